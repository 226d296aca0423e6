import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(torch.sigmoid(x))


batch_size = 64
features = 128


def get_inputs():
    return [torch.randn(batch_size, features)]


def get_init_inputs():
    return []
