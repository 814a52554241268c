default_scope = 'mmseg'
custom_imports = dict(imports=['swin_dense.seg'])
randomness = dict(seed=0)
