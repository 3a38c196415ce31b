"""Where the scripts write unless they are told: never over the committed results."""

from pathlib import Path

OUTPUT = Path(__file__).resolve().parent / "output"
