"""A sample call of every operator, for `neve check` and the contract suite."""

from neve.check.samples import attention, extras, formats, products, recurrent, rows, sampling

SAMPLES = [sample for family in (attention, recurrent, rows, products, sampling) for sample in family.SAMPLES]
"""Those of the public operators."""
EVERY_SAMPLE = [*SAMPLES, *extras.SAMPLES]
CHECKED_SAMPLES = {sample.name: sample for sample in (*EVERY_SAMPLE, *formats.SAMPLES)}
