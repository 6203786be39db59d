# What a pod asks for, by device. `perCard` is multiplied by the pool's cards.
gaudi:
  flag: hpu
  card: habana.ai/gaudi
  # Intel's set-up reserves 220 MiB of huge pages for each CPU thread: about 35,200 MiB on a node with eight cards.
  perCard: {cpu: 8, memoryGi: 96, hugepagesMi: 4400}
cuda:
  flag: cuda
  card: nvidia.com/gpu
  perCard: {cpu: 4, memoryGi: 48}
cpu:
  flag: cpu
  perCard: {cpu: 4, memoryGi: 8}
