"""The default scale of routing weights.

Squash is quadratic near zero, so short capsules get shorter in each layer, and with a fixed deviation
such as 0.1 a stack of small layers starts with outputs and gradients of zero. The first sum's length
follows from the sizes, but agreement then feeds each output its own direction, by a factor that grows
with J / E. So the deviation is solved for, from a model of the whole loop on independent random votes.
"""

import math

# A slight gain, so that lengths in a stack settle at a stable point rather than decay.
INPUT_LENGTH = 2 / 3
OUTPUT_LENGTH = 3 / 4


def default_std(
    in_capsules: int,
    out_dim: int,
    *,
    independent_votes: int,
    softmax_size: int,
    iterations: int,
    activation: str | None,
    squash_k: float,
) -> float:
    """The weights' deviation at which inputs of INPUT_LENGTH give outputs of about OUTPUT_LENGTH.

    ``independent_votes`` is the number of directions that one output's votes span before E limits them:
    I, or at most D if all inputs share a matrix.
    """
    coupling = 1 / softmax_size
    knee = squash_k or 1.0  # With squash_k = 0 every length is 1, and any scale will do.
    exponential = activation == "exponential"
    target = -math.log(1 - OUTPUT_LENGTH) if exponential else math.sqrt(knee / (1 / OUTPUT_LENGTH - 1))

    def last_sum_length(vote_std: float) -> float:
        first = length = coupling * vote_std * math.sqrt(in_capsules * out_dim)
        outputs_so_far = 0.0
        for _ in range(iterations - 1 if softmax_size > 1 else 0):
            outputs_so_far += -math.expm1(-length) if exponential else length**2 / (knee + length**2)
            # The softmax tilts the mean vote toward the output, in deviations of a vote: linearly at
            # first, and at most to the largest of `softmax_size` normal draws.
            linear = (1 - coupling) * (1 + out_dim / independent_votes) * vote_std * outputs_so_far
            limit = math.sqrt(2 * math.log(softmax_size) + out_dim / independent_votes)
            length = first + in_capsules * coupling * vote_std * linear / math.hypot(1, linear / limit)
        return length

    low, high = 0.0, target / (coupling * math.sqrt(in_capsules * out_dim))
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if last_sum_length(middle) < target else (low, middle)
    return high / INPUT_LENGTH
