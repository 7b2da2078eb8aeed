"""The decisions that all adapters share. `hopguard.adapters` exports its public names."""
