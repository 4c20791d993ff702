# The tiny model on 60 MB of English, as bytes: apt install linux-doc-6.1 dict-gcide
# Debian updates linux-doc-6.1, which changes the training and held-out text. Losses then move, mostly by a few hundredths,
# so compare arms within one study, not with figures recorded on another version.
extends: tiny
model.scan: false  # four layers are too few to gain from a scan
data:
  sources:
    - "/usr/share/doc/linux-doc-6.1/Documentation/[!t]*/**/*.rst.gz"  # [!t] leaves out translations/
    - /usr/share/dictd/gcide.dict.dz
train: {eval_tokens: 131072, eval_every: 100000, checkpoint_every: 2000, log_every: 20}
