"""Philox4x32-10 for the oracles, on Python's or NumPy's unsigned 64-bit integers."""


def philox(counter, key):
    k0, k1 = key
    for _ in range(10):
        x, y = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = [y >> 32 ^ counter[1] ^ k0, y % 2**32, x >> 32 ^ counter[3] ^ k1, x % 2**32]
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return counter
