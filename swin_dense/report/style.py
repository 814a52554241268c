"""The report's style sheet."""

STYLE = """
* { box-sizing: border-box }
body { margin: 0 auto; max-width: 1180px; padding: 24px 20px 60px; color: #1c2330; background: #fff;
       font: 15px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums }
h1 { margin: 0 0 6px; font-size: 26px }
h2 { margin: 36px 0 12px; padding-bottom: 5px; border-bottom: 1px solid #d9dee6; font-size: 19px }
h3 { margin: 22px 0 8px; font-size: 15px }
h1, aside, figcaption, .legend, .settings td, .confusion > .scroll tbody th {
    overflow-wrap: anywhere }
nav a { margin-right: 14px; color: #1769d2; text-decoration: none; display: inline-block }
p, small, .absent { color: #5b6575 }
figure { margin: 0 }
figcaption { font-weight: 600 }
img { display: block; width: 100% }

aside { margin-top: 20px; padding: 1px 18px; border-left: 5px solid #e8710a; background: #fdf5ec }
aside h3, aside ul { margin: 12px 0 }

.cards { display: flex; flex-wrap: wrap; gap: 10px; margin-bottom: 10px }
.cards div { min-width: 128px; padding: 8px 14px; border-radius: 8px; background: #f3f5f8 }
.cards b { display: block; font-size: 18px }
.cards.main div { background: #e7f0fc }
.cards.main b { font-size: 32px; line-height: 1.2 }

.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 420px), 1fr)); gap: 22px 32px }
.charts figure { max-width: 560px }
.legend { display: flex; flex-wrap: wrap; gap: 0 14px; padding-left: 12%; font-size: 13px }
.legend i { display: inline-block; width: 14px; height: 4px; margin: 0 5px 3px 0 }
.curves { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(30%, 170px), 1fr)); gap: 12px }
.threshold > .legend { margin-bottom: 8px; padding: 0 }
dl { display: grid; grid-template-columns: auto 1fr; gap: 4px 14px; align-content: center; font-size: 14px }
dd { margin: 0; color: #5b6575 }
.curves figcaption { font-size: 12px; font-weight: 400 }

.scroll { width: fit-content; max-width: 100%; max-height: 85vh; overflow: auto }
table { border-collapse: separate; border-spacing: 0 }
th, td { padding: 4px 12px; border-bottom: 1px solid #e9ecf1; text-align: right }
th { background: #fff; font-weight: 400; text-align: left }
thead th { position: sticky; top: 0; z-index: 1; font-weight: 600; text-align: right }
thead th:first-child, .settings td { text-align: left }
.settings th { color: #5b6575; vertical-align: top }
:is(.classes, .errors) tr > :first-child { position: sticky; left: 0 }
:is(.classes, .errors) thead th:first-child { z-index: 2 }
:is(.classes, .errors) th span { display: block; width: max-content; max-width: min(35vw, 240px);
    overflow-wrap: anywhere }
:is(.classes, .errors) thead th + th span { margin-left: auto }
td.bar { min-width: 88px; background: linear-gradient(#cfe1f9, #cfe1f9) 0 50% / var(--share) 70% no-repeat }

.matrix { font-size: 13px }
.matrix th { padding: 4px 6px; border: 0; font-weight: 400; white-space: nowrap }
.matrix th span { display: block; max-inline-size: 150px; overflow: hidden; text-overflow: ellipsis }
.matrix thead th { padding: 6px 0; vertical-align: bottom; text-align: left }
.matrix thead span { margin: 0 auto; writing-mode: vertical-rl; rotate: 180deg }
.matrix tr > :first-child { position: sticky; left: 0; text-align: right }
.matrix thead th:first-child { z-index: 2 }
.matrix td { min-width: 36px; height: 32px; padding: 0; border-right: 1px solid #e9ecf1; text-align: center }
.matrix tbody tr:hover th { background: #e7f0fc }
.matrix.dense { font-size: 11px; line-height: 1.2 }
.matrix.dense td { min-width: 16px; height: 16px; font-size: 9px }
.matrix.dense tbody th { padding: 0 6px }

.example { margin-bottom: 24px; break-inside: avoid }
.example > div { display: grid; grid-template-columns: 1fr 1fr; gap: 10px }
.example img { max-height: 560px; object-fit: contain; object-position: left }
.suspects { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 340px), 1fr)); gap: 0 28px }
.suspects .example { display: grid; align-content: space-between; font-size: 13px }
@media (max-width: 600px) { .worst .example > div { grid-template-columns: 1fr } }
"""
