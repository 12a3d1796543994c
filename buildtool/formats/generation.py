"""The names that `generate:` adds to a package."""

# Entry points, which only the generator calls. A GPU gets the last: it is DECODE for one sequence, with GEMVs.
PREFILL, DECODE, DECODE_ONE = STEPS = "generate_prefill", "generate_decode", "generate_decode_one"
GENERATE = "generate"  # the entry of the reference cases that check those together

TOKENS = "step_tokens"  # in a chunk of a prompt
LOGITS = "step_logits"  # of those, how many get logits
SEQUENCES = "step_sequences"
TABLE_PAGES = "table_pages"  # in a row of the page table
CACHE_PAGES = "cache_pages"
DIMS = TOKENS, LOGITS, SEQUENCES, TABLE_PAGES, CACHE_PAGES
