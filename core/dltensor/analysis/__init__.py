"""Values in, a record out: statistics, hashes, comparisons and previews."""
