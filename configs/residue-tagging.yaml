# Fine-tunes ESM-2 to label each residue: add data.train=SEQUENCES.fasta,LABELS.fasta.
task: residue-tagging
model:
  pretrained: facebook/esm2_t6_8M_UR50D
data:
  units: characters
train:
  batch_tokens: 2048
