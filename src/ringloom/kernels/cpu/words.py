"""Keeps the words of a basis conversion as doubles, so that the many rows that read them need not convert them."""

from collections.abc import Set
from dataclasses import replace

from ringloom.kernels import language as lang
from ringloom.kernels.plan import Plan
from ringloom.kernels.selection import Access, Dot, Form, Instruction, KernelStep, Limb, Location, Round


def word_buffers(plan: Plan) -> set[lang.Buffer]:
    """The temporaries that only sums write, and that are only read as whole words."""
    buffers = set(plan.temporaries)
    steps = [step for launch in plan.launches for step in launch.steps]
    for step in steps:
        others = [x.location for x in step.sources if x.access != Access(Form.WORD)]
        if not isinstance(step.instruction, Dot):
            others.append(step.destination)
        buffers -= {x.buffer for x in others if isinstance(x, Limb)}
    # A quotient reads all of its words in one form.
    quotients = [
        {x.location.buffer for x in step.sources if isinstance(x.location, Limb)}
        for step in steps
        if isinstance(step.instruction, Round)
    ]
    while mixed := [read for read in quotients if read & buffers and read - buffers]:
        buffers.difference_update(*mixed)
    return buffers


def in_doubles(step: KernelStep, buffers: Set[lang.Buffer]) -> Instruction:
    """The step's instruction, given that `buffers` hold doubles."""

    def held(location: Location) -> bool:
        return isinstance(location, Limb) and location.buffer in buffers

    instruction = step.instruction
    if not buffers or not any(map(held, step.locations)):
        return instruction
    if not isinstance(instruction, Dot):
        return Round(len(step.sources) // 2, Form.CANONICAL)
    accesses = (Access(Form.CANONICAL) if held(x.location) else x.access for x in step.sources)
    terms = tuple((negative, tuple(next(accesses) for _ in factors)) for negative, factors in instruction.terms)
    return replace(instruction, terms=terms, result=Form.CANONICAL if held(step.destination) else instruction.result)
