# A hardware profile, read from the card's driver but for load_bytes.
# To use it, set HOTOPS_HARDWARE to this file's path.
hotops_profile: 1
name: Sample card
tier: portable
sms: 20
lanes: 64
threads_per_block: 512
threads_per_sm: 2048
registers_per_sm: 131072
shared_bytes_per_block: 48 KiB
shared_bytes_per_sm: 128 KiB
load_bytes: 4
bandwidth_gbps: 600
l2_bytes: 6 MiB
memory_bytes: 34089730048
