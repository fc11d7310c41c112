# The image for `nnetbuild submit --backend kubernetes`. See docs/kubernetes.md.
FROM python:3.11-slim

# torch is most of the image and brings CUDA's libraries, so it has a layer that rarely changes.
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch

COPY pyproject.toml README.md /src/
COPY nnetbuild /src/nnetbuild
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[media,s3]'

# A pod may run under an id that has no account here. torch wants its name, and Numba a cache.
ENV USER=nnetbuild HOME=/tmp

CMD ["nnetbuild", "--help"]
