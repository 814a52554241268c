default_scope = 'mmdet'
custom_imports = dict(imports=['swin_dense.det'])
randomness = dict(seed=0)
