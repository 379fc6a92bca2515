"""Train on your own machine, and save each epoch into the inbox, where it becomes a version.

    python examples/train_epochs.py inbox/digits

The last epoch's learning rate is far too high, so that there is a regression to find.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch

import train_digits

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)

# The definition, and labelled samples on which each version is compared with the one before.
shutil.copyfile(train_digits.__file__, folder / "model.py")
images, labels = train_digits.draw(600)
np.savez(folder / "samples.npz", input=images.numpy(), labels=labels.numpy())

model = train_digits.build_model()
for epoch, rate in enumerate([3e-3, 3e-3, 1e-3, 0.1], 1):
    train_digits.train(model, 60, rate)
    torch.save(model.state_dict(), folder / f"epoch-{epoch}.pt")
    print(f"saved {folder}/epoch-{epoch}.pt")
