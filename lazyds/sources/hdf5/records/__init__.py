"""`Records`: files with a group, or a dataset, for each record.

`survey` walks the files once, by `pattern_walk` under `record=`, and notes each array's shape and
place. `kinds` works out what the axes mean, `index` which conformers stay, and `layout` turns both
into `columns`.
"""
