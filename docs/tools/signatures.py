"""Gives sources and named tuples their signatures in the reference.

Its parser makes a signature from a class's fields only if the class is decorated with `dataclass`.
"""

import griffe


class FieldSignatures(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: object) -> None:
        marks = {*map(str, cls.bases), *(str(each.value) for each in cls.decorators)}
        if marks & {"source_class", "NamedTuple"}:
            name = griffe.ExprName("dataclass", "dataclasses")
            cls.decorators.append(griffe.Decorator(name, lineno=None, endlineno=None))
