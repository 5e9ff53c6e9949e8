"""Running a recurrent layer over sequences that lie end to end, as a batch's entries do."""

from collections.abc import Sequence

from torch import Tensor, nn


def run(rnn: nn.RNNBase, inputs: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The outputs for ``(row, time, features)``, and the state after them.

    A state is ``[h]``, or ``[h, c]`` for an LSTM, each with shape ``(row, layer, units)``.
    """
    hidden = tuple(part.transpose(0, 1).contiguous() for part in state)
    time_axis, is_lstm = int(rnn.batch_first), isinstance(rnn, nn.LSTM)
    outputs, last = rnn(inputs.movedim(1, time_axis), hidden if is_lstm else hidden[0])
    last_state = [part.transpose(0, 1) for part in (last if is_lstm else [last])]
    return outputs.movedim(time_axis, 1), last_state


def unroll(rnn: nn.RNNBase, inputs: Tensor, positions: Tensor, state: Sequence[Tensor]) -> Tensor:
    """The output for each row of ``inputs``.

    Args:
        positions: How far into its sequence each row is.
        state: With a row for each sequence, from which it starts.
    """
    places = (positions == 0).cumsum(0) - 1, positions
    padded = inputs.new_zeros(len(state[0]), int(positions.max()) + 1, inputs.shape[1])
    return run(rnn, padded.index_put(places, inputs), state)[0][places]
