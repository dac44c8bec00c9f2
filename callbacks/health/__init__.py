"""Why a run diverges, or is slow."""
