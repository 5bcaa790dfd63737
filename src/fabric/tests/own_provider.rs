//! What a rail gains from our own provider.

use std::ffi::c_int;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

use super::*;

fn open_with_ecn(ip: IpAddr) -> FabricLink {
    let provider = open_provider("seqlane").unwrap();
    let spec = provider.specs().iter().find(|spec| spec.ip == Some(ip)).unwrap();
    FabricLink::open(spec, &LinkOptions { ecn: true, ..LinkOptions::default() }).unwrap()
}

fn pair() -> Pair {
    Pair::on(&open_provider(" Seqlane ").unwrap(), LOOPBACK)
}

fn set_option(rail: &FabricLink, level: c_int, option: c_int, value: c_int) {
    // SAFETY: the pointer and the length describe `value`.
    let result =
        unsafe { libc::setsockopt(socket_of(rail).as_raw_fd(), level, option, (&raw const value).cast(), 4) };
    assert_eq!(result, 0);
}

/// Sends one batch, and returns how many datagrams each `receive` gave.
fn reads_for(pair: &mut Pair, sizes: &[usize]) -> Vec<usize> {
    let sent = datagrams(sizes.iter().copied());
    sent.iter().for_each(|datagram| pair.from.stage(pair.route, datagram, &[]));
    pair.from.flush();
    let (mut arrived, mut reads) = (Vec::new(), Vec::new());
    until("the batch arrives", || {
        reads.push(pair.to.read(|datagram, _| arrived.push(datagram.to_vec())));
        arrived.len() >= sent.len()
    });
    assert!(arrived == sent && drain(&mut pair.to).is_empty());
    reads.retain(|&count| count > 0);
    reads
}

/// Sends one batch, and returns the length of each run that arrived as one.
fn runs_for(pair: &mut Pair, sizes: &[usize]) -> Vec<usize> {
    let (sent, mut runs) = (datagrams(sizes.iter().copied()), Vec::new());
    sent.iter().for_each(|datagram| pair.from.stage(pair.route, datagram, &[]));
    pair.from.flush();
    until("the batch arrives", || {
        pair.to.receive(true, |run, _| runs.push(run.to_vec()));
        runs.concat() == sent.concat()
    });
    runs.iter().map(Vec::len).collect()
}

#[test]
fn equal_datagrams_travel_as_one_up_to_the_limits() {
    let mut pair = pair();
    assert_eq!(pair.from.offloads(), Offloads { gso: true, gro: true });
    assert_eq!(reads_for(&mut pair, &[1472; 44]), [44]);
    assert_eq!(runs_for(&mut pair, &[1472; 45]), [44 * 1472, 1472]);
    assert_eq!(runs_for(&mut pair, &[32; 64]), [63 * 32, 32]);
    // Only the last may be shorter, and none longer.
    assert_eq!(runs_for(&mut pair, &[100, 100, 50, 50]), [250, 50]);
    assert_eq!(runs_for(&mut pair, &[50, 100]), [50, 100]);
}

#[test]
fn refused_segmentation_loses_nothing_and_is_turned_off() {
    let mut pair = pair();
    // Without checksums the kernel refuses GSO, as it does for a NIC that cannot compute them.
    set_option(&pair.from, libc::SOL_SOCKET, libc::SO_NO_CHECK, 1);
    for _ in 0..2 {
        let sent = datagrams([9].into_iter().chain([1000; 20]).chain([500, 700, 700]));
        assert!(pair.carry(&sent) == sent);
        assert_eq!((pair.from.offloads().gso, pair.from.send_errors()), (false, (0, None)));
    }
}

#[test]
fn without_gro_one_call_still_reads_several() {
    let mut pair = pair();
    set_option(&pair.to, libc::SOL_UDP, libc::UDP_GRO, 0);
    assert_eq!(reads_for(&mut pair, &[1472; 20]), [1, 8, 8, 3]);
}

#[test]
fn a_shrunken_mtu_fails_long_datagrams_and_keeps_segmentation() {
    in_namespace(|| {
        let mut pair = pair();
        configure("ip link set lo mtu 1300");
        for datagram in datagrams([1472, 1472, 1000]) {
            pair.from.stage(pair.route, &datagram, &[]);
        }
        pair.from.flush();
        assert_eq!(pair.collect(1)[0].len(), 1000);
        assert_eq!(pair.from.send_errors(), (2, Some(libc::EMSGSIZE)));
        assert_eq!(reads_for(&mut pair, &[1272; 10]), [10]);
    });
}

#[test]
fn congestion_marks_are_invited_and_reported() {
    in_namespace(|| {
        for ip in [LOOPBACK, "::1".parse().unwrap()] {
            let mut rail = open_with_ecn(ip);
            let (own, address) = (socket_of(&rail), rail.socket_address().unwrap());
            assert_eq!(if ip.is_ipv4() { own.tos_v4() } else { own.tclass_v6() }.unwrap(), 0b10);
            let sender = Socket::new(Domain::for_address(address), Type::DGRAM, None).unwrap();
            for class in [0b00, 0b11, 0b10, 0b01, 0b1011] {
                if ip.is_ipv4() { sender.set_tos_v4(class) } else { sender.set_tclass_v6(class) }.unwrap();
                sender.send_to(b"x", &address.into()).unwrap();
                let check = |_: &[u8], arrival: Metadata| assert_eq!(arrival.congested, class & 0b11 == 0b11);
                until("it arrives", || rail.read(check) == 1);
            }
        }
    });
}

#[test]
fn each_datagram_travels_as_its_handling_says() {
    in_namespace(|| {
        configure("nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }'");
        configure("nft 'add rule inet t c ip ecn ect0 drop; add rule inet t c ip6 ecn ect0 drop'");
        for ip in [LOOPBACK, "::1".parse().unwrap()] {
            let [mut from, mut to] = [ip; 2].map(open_with_ecn);
            to.receive(true, |_, _| {});
            let mut pair = Pair { route: from.resolve(&to.name()).unwrap(), from, to };
            for (byte, is_ect, joins_run) in
                [(1, true, false), (2, false, false), (3, false, false), (4, false, true)]
            {
                pair.from.post(pair.route, Handling { is_ect, joins_run, source_port: 0 }, &[byte], &[]);
            }
            pair.from.flush();
            assert_eq!(pair.collect(2), [&[2][..], &[3, 4]]);
        }
    });
}

#[test]
fn time_in_the_socket_is_reported() {
    let mut pair = pair();
    let pause = Duration::from_millis(5);
    // The kernel starts to stamp packets a moment after the first socket asks.
    until("a datagram has a stamp", || {
        let start = Instant::now();
        pair.from.stage(pair.route, b"x", &[]);
        pair.from.flush();
        assert!(is_readable(&pair.to, PATIENCE));
        std::thread::sleep(pause);
        let mut waited = Duration::ZERO;
        pair.to.read(|_, arrival| waited = arrival.waited.into());
        (pause..=start.elapsed()).contains(&waited)
    });
}

#[test]
fn merged_reads_come_whole_with_metadata_or_without() {
    let mut pair = pair();
    let sent = datagrams([1000, 1000, 300]);
    for needs_metadata in [true, false, false, true] {
        pair.to.receive(needs_metadata, |_, _| {});
        sent.iter().for_each(|datagram| pair.from.stage(pair.route, datagram, &[]));
        pair.from.flush();
        assert!(pair.collect(1) == [sent.concat()]);
    }
}

#[test]
fn the_receive_buffer_is_what_the_kernel_granted() {
    let provider = open_provider("seqlane").unwrap();
    let spec = provider.specs().iter().find(|spec| spec.ip == Some(LOOPBACK)).unwrap();
    let granted = |socket_buffer| {
        let rail = FabricLink::open(spec, &LinkOptions { socket_buffer, ..LinkOptions::default() }).unwrap();
        assert_eq!(rail.receive_buffer(), socket_of(&rail).recv_buffer_size().unwrap());
        rail.receive_buffer()
    };
    assert_eq!(granted(50_000), 100_000);
    assert!(granted(usize::MAX) >= granted(0));
}
