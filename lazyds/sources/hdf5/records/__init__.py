"""`Records`: files with a group, or a dataset, for each record.

`walk`, or `pattern_walk` under `record=`, goes through the files once, and notes each array's shape
and place in a `survey`. `kinds` works out what the axes mean, `index` which conformers stay, and
`layout` turns both into `columns`.
"""
