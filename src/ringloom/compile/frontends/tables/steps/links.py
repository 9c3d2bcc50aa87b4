"""What models make of their scores in the end: probabilities, counts and the like."""

import torch

from ringloom.compile.frontends.tables.algebra import Features, computed


def identity(scores: Features) -> Features:
    return scores


def exponential(scores: Features) -> Features:
    return computed(torch.exp, scores)


def sigmoid(scores: Features) -> Features:
    return computed(torch.sigmoid, scores)


def softmax(scores: Features) -> Features:
    return computed(lambda y: y.softmax(1), scores)


def with_complement(probabilities: Features) -> Features:
    """A single probability is that of the second of two classes, and gets the first's before it."""
    return computed(lambda p: torch.cat([1 - p, p], 1), probabilities) if len(probabilities) == 1 else probabilities


def class_probabilities(scores: Features) -> Features:
    """From a logit for each class, or from one for the second of two."""
    return softmax(scores) if len(scores) > 1 else with_complement(sigmoid(scores))
