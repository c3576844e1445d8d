# syntax=docker/dockerfile:1
# The image needs Python 3.11, pip and torch 2.11, or later ones. NVIDIA's also has Transformer Engine.
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:26.03-py3
FROM ${BASE_IMAGE}

WORKDIR /opt/gradsnap
COPY . .
# PyTorch's own images keep torch in the system's Python, which refuses pip without this.
RUN --mount=type=cache,target=/root/.cache/pip PIP_BREAK_SYSTEM_PACKAGES=1 sh tools/install_beside_torch.sh

ENTRYPOINT ["snap"]
CMD ["doctor"]
