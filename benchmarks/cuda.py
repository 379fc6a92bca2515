"""BERT-base at batch 1 and sequence 128 on CUDA. Random weights, so it runs offline."""

import sys

import transformers

from harness import scratch_site

with scratch_site("[providers.cuda]\nrequired = true") as site:
    transformers.BertModel(transformers.BertConfig()).save_pretrained(site.inbox / "bert")
    site.run_once()
    if site.job("bert")["state"] != "succeeded":
        sys.exit(site.failure("bert"))
    for row in site.rows("SELECT * FROM results WHERE is_opt"):
        speed = f"{row['p50_ms']:6.2f} ms {row['speedup']:5.2f}×" if row["speedup"] else ""
        print(f"{row['variant']:30}{row['status']:11}{speed:18}{row['reason']}")
    (best,) = site.rows("SELECT * FROM best")
    print(
        f"{site.manifest('bert')['hardware']['cuda']['name']}: "
        f"{best['speedup']:.2f}× (target: 3.5×)"
    )
