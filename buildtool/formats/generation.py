"""The names that `generate:` adds to a package."""

# Entry points, which only the generator calls. A GPU gets DECODE_ONE: it is DECODE for one sequence, with GEMVs.
PREFILL, DECODE, DECODE_ONE, ENCODE = "generate_prefill", "generate_decode", "generate_decode_one", "generate_encode"
STEPS = PREFILL, DECODE, DECODE_ONE, ENCODE
GENERATE = "generate"  # the entry of the reference cases that check those together

TOKENS = "step_tokens"  # in a chunk of a prompt
LOGITS = "step_logits"  # of those, how many get logits
SEQUENCES = "step_sequences"
TABLE_PAGES = "table_pages"  # in a row of the page table
CACHE_PAGES = "cache_pages"
ENCODER_TOKENS = "encoder_tokens"
ENCODER_PAGES = "encoder_pages"  # in a row of the table for cross-attention
STATE_SLOTS = "state_slots"  # in the pool of recurrent state
POOL_DIMS = TABLE_PAGES, CACHE_PAGES, ENCODER_PAGES, STATE_SLOTS  # no kernel's configuration depends on these
DIMS = TOKENS, LOGITS, SEQUENCES, ENCODER_TOKENS, *POOL_DIMS
