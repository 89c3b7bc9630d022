"""`Records`: files with one group per record.

`survey` walks the files once and notes each array's shape and place. `kinds` works out what the
axes mean, `index` which conformers stay, and `layout` turns both into `columns`.
"""
