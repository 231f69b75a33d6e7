"""Error-correcting output codes for multi-label problems (Zhang 2011, §8 and §9)."""
