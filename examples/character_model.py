"""Learns to write text one character at a time, with an LSTM and truncated backpropagation through time.

The text is the part of Python's language reference that ships with Python for `help()`.
Run it with: python examples/character_model.py
"""

from pydoc_data.topics import topics

import numpy as np

import flatgrad as fg

SEQUENCE_LENGTH = 200


def write(net: fg.Network, alphabet: list[str], prompt: str, length: int, temperature: float = 0.6) -> str:
    """Go on from `prompt` with characters drawn from the network's predictions."""
    rng, text, unread = np.random.default_rng(0), prompt, prompt
    net.rnn_clear_state()
    for _ in range(length):
        indices = np.array([[[alphabet.index(character) for character in unread]]])
        odds = net.rnn_time_step(indices)[0, :, -1].astype(float) ** (1 / temperature)
        unread = alphabet[rng.choice(len(alphabet), p=odds / odds.sum())]
        text += unread
    return text


def main() -> None:
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    alphabet = sorted(set(text))
    codes = np.searchsorted(alphabet, list(text))
    pieces = np.lib.stride_tricks.sliding_window_view(codes, SEQUENCE_LENGTH + 1)[::SEQUENCE_LENGTH]
    x, y = pieces[:, :-1], pieces[:, 1:]  # each step's label is the next character
    train, test = slice(None, -100), slice(-100, None)

    net = fg.MultiLayerNetwork(
        [fg.EmbeddingSequence(len(alphabet), 24), fg.LSTM(96), fg.RnnOutput(len(alphabet))],
        input_shape=(1, None),
        updater=fg.Adam(0.01),
        tbptt_length=50,
        seed=0,
    )
    print(net.summary())
    net.fit(x[train], y[train], epochs=2, batch_size=16)

    bits = net.score(x[test], y[test]) / SEQUENCE_LENGTH / np.log(2)
    print(f"{bits:.2f} bits per character on held-out text; guessing takes {np.log2(len(alphabet)):.2f}.")
    print(write(net, alphabet, "The function ", 300))


if __name__ == "__main__":
    main()
