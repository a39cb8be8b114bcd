"""The catalog as users of other engines would write it. Each takes INPUT and OUTPUT folders."""
