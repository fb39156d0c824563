"""Writes the codebooks of ggml's IQ types beside this file. Needs `pip install gguf==0.19.0`."""

from pathlib import Path

from gguf import quants


def main() -> None:
    folder = Path(__file__).parent
    for kind in (quants.IQ1_S, quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S):
        kind.init_grid()
        assert kind.grid is not None
        (folder / f"{kind.__name__.lower()}.bin").write_bytes(kind.grid.astype("int8").tobytes())
    (folder / "iq4.bin").write_bytes(bytes(level % 256 for level in quants.IQ4_NL.kvalues))


if __name__ == "__main__":
    main()
