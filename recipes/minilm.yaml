# Token embeddings for sentence similarity. Average them over the attention mask to get a sentence's embedding.
name: minilm
version: 1.0.0

model:
  huggingface: sentence-transformers/all-MiniLM-L6-v2

dims:
  batch: {max: 32, tune: [1, 8]}
  seq:   {max: 512, tune: [128]}

inputs:
  input_ids:      {dtype: int64, shape: [batch, seq], range: [0, 30521]}
  attention_mask: {dtype: int64, shape: [batch, seq], range: [0, 1]}
outputs: [last_hidden_state]
