"""The default scale of routing weights.

Squash is quadratic near zero, so short capsules get shorter in each layer, and with a fixed deviation
such as 0.1 a stack of small layers starts with outputs and gradients of zero. The first sum's length
follows from the sizes, but agreement then feeds each output its own direction, by a factor that grows
with J / E. So the deviation is solved for, from a model of the whole loop on independent random votes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

# A gain above 1, so that lengths in a stack settle at a stable point rather than decay.
INPUT_LENGTH = 0.6
OUTPUT_LENGTH = 0.75
# Beyond this, routing is winner-take-all from the start, and the outputs that lose get no gradient.
# It binds where there are few inputs to each output, which then start shorter.
MAX_LOGIT_STD = 0.25
# k-means takes its logits anew in each iteration, so they stay soft at a larger deviation.
MAX_KMEANS_VOTE_STD = 0.4
# What is assumed of counts that are left open. A single layer recovers from short outputs, but not from
# saturated ones, so sequences are assumed to be long.
TYPICAL_INPUTS, TYPICAL_OUTPUTS = 256, 4
# The part of an input that points the same way as the others, such as the words on a text's topic.
# Shared weights turn that part into equal votes, whose sum grows with I and not with √I.
COMMON_PART = 0.3


class Fan(NamedTuple):
    """The sizes of a layer, as far as they decide its initial weights."""

    inputs: int
    outputs: int
    out_dim: int
    sum_gain: float  # how much longer the sum of an output's votes is than one of them
    input_length: float


def fan_of(inputs: int | None, in_dim: int, outputs: int | None, out_dim: int, inputs_share: bool) -> Fan:
    inputs = inputs or TYPICAL_INPUTS
    sum_gain = math.sqrt(inputs + inputs_share * COMMON_PART**2 * inputs * (inputs - 1))
    # Inputs that are wider than the outputs may be several capsules regrouped into one, which is longer.
    input_length = INPUT_LENGTH * math.sqrt(max(in_dim / out_dim, 1))
    return Fan(inputs, outputs or TYPICAL_OUTPUTS, out_dim, sum_gain, input_length)


def dynamic_std(
    fan: Fan,
    *,
    softmax_over: str = "outputs",
    leaky: bool = False,
    iterations: int = 3,
    activation: str | None = "squash",
    squash_k: float = 1.0,
    first_coupling: float | None = None,
) -> float:
    """The weights' deviation at which inputs of the fan's length give outputs of up to OUTPUT_LENGTH."""
    softmax_size = (fan.inputs if softmax_over == "inputs" else fan.outputs) + leaky
    coupling = first_coupling or 1 / softmax_size
    share = fan.inputs * coupling  # How many whole votes an output receives.
    # Outputs that compete for few votes may lose them all, so their feedback is relied on less.
    feedback_gain = share if softmax_over == "inputs" else share * share / (share + 1)
    first_gain = _first_gain(fan, coupling)
    knee = squash_k or 1.0  # With squash_k = 0 every length is 1, and any scale will do.
    exponential = activation == "exponential"
    target = _unsquashed_length(exponential, knee)

    def is_too_large(vote_std: float) -> bool:
        length, outputs_so_far = first_gain * vote_std, 0.0
        for _ in range(iterations - 1 if softmax_size > 1 else 0):
            outputs_so_far += -math.expm1(-length) if exponential else length**2 / (knee + length**2)
            tilt = _tilt(vote_std * outputs_so_far, softmax_size)
            length = vote_std * (first_gain + feedback_gain * tilt)
        return length > target or vote_std * outputs_so_far > MAX_LOGIT_STD

    return _largest(is_too_large, target / first_gain) / fan.input_length


def attention_std(fan: Fan) -> float:
    """As `dynamic_std`, for self-attention routing."""
    first_gain, target = _first_gain(fan, 1 / fan.outputs), _unsquashed_length(exponential=True)

    def is_too_large(vote_std: float) -> bool:
        logit_std = vote_std**2 * fan.sum_gain
        length = vote_std * (first_gain + fan.inputs / fan.outputs * _tilt(logit_std, fan.outputs))
        return length > target or logit_std > MAX_LOGIT_STD

    return _largest(is_too_large, target / first_gain) / fan.input_length


def kmeans_std(fan: Fan, similarity: str) -> float:
    """As `dynamic_std`, for k-means routing."""
    first_gain, target = _first_gain(fan, 1 / fan.outputs), _unsquashed_length(exponential=False)

    def is_too_large(vote_std: float) -> bool:
        logit_std = vote_std if similarity == "dot" else fan.out_dim**-0.5
        if similarity == "tanimoto":
            logit_std = vote_std * target / (fan.out_dim * vote_std**2 + target**2)
        length = vote_std * (first_gain + fan.inputs / fan.outputs * _tilt(logit_std, fan.outputs))
        return length > target or vote_std > MAX_KMEANS_VOTE_STD

    return _largest(is_too_large, target / first_gain) / fan.input_length


def _first_gain(fan: Fan, coupling: float) -> float:
    """The length of an output's first sum, in deviations of a vote's numbers."""
    return coupling * fan.sum_gain * math.sqrt(fan.out_dim)


def _unsquashed_length(exponential: bool, knee: float = 1.0) -> float:
    """The length that is squashed to OUTPUT_LENGTH."""
    return -math.log(1 - OUTPUT_LENGTH) if exponential else math.sqrt(knee / (1 / OUTPUT_LENGTH - 1))


def _tilt(logit_std: float, softmax_size: int) -> float:
    """How far the softmax moves the mean vote toward its output, in deviations of a vote.

    By the logits' deviation at first, and at most to the largest of `softmax_size` normal draws.
    """
    if softmax_size == 1:
        return 0.0
    tilt = (1 - 1 / softmax_size) * logit_std
    return tilt / math.hypot(1, tilt / math.sqrt(2 * math.log(softmax_size)))


def _largest(is_too_large: Callable[[float], bool], high: float) -> float:
    """Bisect for the deviation of a vote's numbers."""
    low = 0.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (low, middle) if is_too_large(middle) else (middle, high)
    return high
