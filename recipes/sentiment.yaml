# Sentiment of English text: logit 0 is negative, logit 1 is positive.
name: sentiment
version: 1.0.0

model:
  huggingface: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  class: AutoModelForSequenceClassification

dims:
  batch: {max: 32, tune: [1, 8]}
  seq:   {max: 512, tune: [128]}

inputs:
  input_ids:      {dtype: int64, shape: [batch, seq], range: [0, 30521]}
  attention_mask: {dtype: int64, shape: [batch, seq], range: [0, 1]}
outputs: [logits]
