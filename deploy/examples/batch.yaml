# A batch job on CPU workers. Its files are on a claim named outrider-data.
mode: batch
volumes:
  data: outrider-data
batch:
  input: /data/in.jsonl
  output: /data/out.jsonl
