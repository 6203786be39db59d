# What a pod asks for, by device. `perCard` is multiplied by the pool's cards.
gaudi:
  flag: hpu
  card: habana.ai/gaudi
  perCard: {cpu: 8, memoryGi: 96, hugepagesMi: 11874}
cuda:
  flag: cuda
  card: nvidia.com/gpu
  perCard: {cpu: 4, memoryGi: 48}
cpu:
  flag: cpu
  perCard: {cpu: 4, memoryGi: 8}
