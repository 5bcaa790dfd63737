"""Makes the datagrams that a job must ignore. Runs on a testbed host.

strays.py record FILE                 keep the first UDP payloads that reach eth0
strays.py replay FILE ADDRESS PORT    send them again, whole and damaged, among random datagrams
"""

import random
import socket
import sys
import time
from pathlib import Path

ETH_P_IP = 0x0800
IP_AND_UDP_HEADERS = 28


def record(file):
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
        tap.bind(("eth0", ETH_P_IP))
        print("recording", flush=True)
        payloads = []
        while len(payloads) < 40:
            packet = tap.recv(65536)
            if packet[9] == socket.IPPROTO_UDP:
                payloads.append(packet[IP_AND_UDP_HEADERS:][:1472].hex())
    Path(file).write_text("\n".join(payloads))


def replay(file, address, port):
    chance = random.Random(1)
    earlier = [bytes.fromhex(line) for line in Path(file).read_text().split()]
    next_version = [bytes([packet[0] + 0x10]) + packet[1:] for packet in earlier]
    truncated = [packet[:size] for packet in earlier for size in range(40)]
    noise = [chance.randbytes(chance.randrange(1473)) for _ in range(10000)]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        for number, datagram in enumerate(earlier * 50 + next_version + truncated + noise):
            sender.sendto(datagram, (address, int(port)))
            if number % 50 == 0:
                time.sleep(0.001)


if __name__ == "__main__":
    {"record": record, "replay": replay}[sys.argv[1]](*sys.argv[2:])
