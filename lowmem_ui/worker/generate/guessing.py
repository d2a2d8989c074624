"""Guesses a row's next tokens from its own text, so that one pass through streamed layers can confirm several."""

_MATCH_LENGTHS = (3, 2)


def guessed(tokens: list[int], most: int) -> list[int]:
    """Return what followed the last few tokens when they last occurred, if they have."""
    for length in _MATCH_LENGTHS:
        ending = tokens[-length:]
        for stop in range(len(tokens) - 1, length - 1, -1):
            if tokens[stop - 1] == ending[-1] and tokens[stop - length : stop] == ending:
                return tokens[stop : stop + most]
    return []
