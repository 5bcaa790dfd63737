//! Reading nets and scripts.

use std::path::Path;

use seqlane::time::micros;
use seqlane_sim::{Cable, NetFile, ParseError, PortId, Script};

const PAIR: &str =
    "Switch 4 \"s\"\n[1] \"a\"[1]\n[2] \"b\"[2]\n\nHca 1 \"a\"\n[1] \"s\"[1]\n\nHca 2 \"b\"\n[2] \"s\"[2]\n";

fn parse(text: &str) -> Result<NetFile, ParseError> {
    NetFile::parse(text, Path::new("net"))
}

/// The two directions of the cable between "s" and "a".
fn first_cable(text: &str) -> [Cable; 2] {
    let net = parse(text).unwrap().net;
    [0, 1].map(|node| net.cable(PortId { node, port: 1 }).unwrap())
}

#[test]
fn untidy_files_mean_the_same() {
    let untidy = [
        PAIR.replace('\n', "\r\n"),
        format!("# a remark\n{PAIR}").replace('\n', "\r"),
        PAIR.replace(' ', " \t "),
        PAIR.replace("\"[", "\" [ ").replace("\n[", "\n\n   ["),
        PAIR.replace("\n\n", "\n").replace('\n', " # a \"remark\n"),
        PAIR.replace("Switch", "SWITCH").replace("Hca", "ca"),
        PAIR.replace("[1] \"s\"[1]\n", ""),
        format!("\u{feff}{}", PAIR.trim_end()),
    ];
    for text in untidy {
        assert_eq!(parse(&text), Ok(parse(PAIR).unwrap()), "{text}");
    }
}

#[test]
fn options_set_the_cable() {
    let rates = [
        ("", 8.0),
        ("w=1", 2.0),
        ("w=12 s=4", 96.0),
        ("speed = 3", 16.0),
        ("e=3 s=1", 100.0),
        ("GBIT=2.5", 2.5),
    ];
    for (options, gigabits) in rates {
        let rates = first_cable(&format!("{options}\n{PAIR}")).map(|cable| cable.bits_per_second as f64);
        assert_eq!(rates, [gigabits * 1e9; 2], "{options}");
    }
    let both = Cable { delay: micros(3), ..Cable::gigabits(2) };
    let switch = Cable { queue_bytes: 64 << 10, ecn_bytes: Some(8000), mtu: 9000, ..both };
    let text = PAIR.replace("\"a\"[1]", "\"a\"[1] w=1 delay=3us buffer=64KiB ecn=8kB mtu=9000");
    assert_eq!(first_cable(&text), [switch, both]);
}

#[test]
fn what_ibnetdiscover_prints_loads() {
    let text = "vendid=0x2c9\nswitchguid=0xa1(a1)\n\
        Switch\t36 \"S-a1\"\t\t# \"core #1\" enhanced port 0 lid 1 lmc 0\n\
        [1][ext 7]\t\"H-b2\"[1](b3) \t\t# \"node HCA-1\" lid 2 4xEDR\n\n\
        caguid=0xb2\nCa\t2 \"H-b2\"\t\t# \"node HCA-1\"\n\
        [1](b3) \t\"S-a1\"[1]\t\t# lid 2 lmc 0 \"core #1\" lid 1 4xEDR\n";
    assert_eq!(first_cable(text), [Cable::gigabits(100); 2]);
}

#[test]
fn a_bad_line_is_reported_with_its_number() {
    let cases = [
        ("Swich 4 \"t\"", "`Swich 4 \"t\"` is not a node, a cable or a setting"),
        ("Switch 256 \"t\"", "`256` is not a port number from 1 to 255"),
        ("Switch 4 t", "expected a name in double quotes at `t`"),
        ("Hca 1 \"a\"", "there is already a node called \"a\""),
        ("[3] \"s\"[3]", "\"b\" has no port 3: its last is 2"),
        ("[1] \"s\"[5]", "\"s\" has no port 5: its last is 4"),
        ("[1] \"s[3]", "a closing \" is missing"),
        ("[1] \"t\"[1]", "there is no node called \"t\""),
        ("[1] \"s\"[1]", "\"s\"[1] is already linked to \"a\"[1]"),
        ("[1] \"b\"[1]", "a port cannot be linked to itself"),
        ("[1] \"s\"[3] w=3", "`w=3` should be 1, 2, 4, 8 or 12 lanes"),
        ("gbit=0", "`gbit=0` should be a number of Gbit/s from 0.001 to 10000"),
        ("rate=5", "expected one of w=, s=, e=, gbit=, delay=, buffer=, ecn= and mtu= at `rate=5`"),
        ("include \"absent\"", "absent: No such file or directory (os error 2)"),
        ("do Unlink \"b\"[1]", "\"b\"[1] has no cable"),
        ("do Error \"a\" 101", "`101` is not a percentage from 0 to 100"),
        ("do Error \"a\" 5 17", "expected the end of the line at `17`"),
        ("do Wait -1", "`-1` is not a number of seconds, or a time such as 20ms"),
        ("do Wait 2h", "a script may wait for an hour in all"),
        ("do UDP \"a\" refuse", "`refuse` is not one of pass, drop"),
        ("do Reset \"s\"", "\"s\" is not an Hca with a cable"),
        ("do Stall \"a\" long", "`long` is not a number of seconds, or a time such as 20ms"),
        ("do Descriptors \"a\" -1", "`-1` is not a number of descriptors"),
        (
            "do Dump",
            "`Dump` is not one of Error, Unlink, ReLink, UDP, TCP, Stall, Reset, Descriptors and Wait",
        ),
    ];
    for (line, problem) in cases {
        assert_eq!(parse(&format!("{PAIR}{line}")).unwrap_err().to_string(), format!("net:10: {problem}"));
    }
    assert_eq!(parse("").unwrap_err().to_string(), "net: it has no Hca with a cable");
}

#[test]
fn do_lines_are_a_script() {
    let file = parse(&format!("do wait 0.02\ndo ERROR \"s\" 0.5%\n{PAIR}")).unwrap();
    let mut script = Script::default();
    script
        .append("Wait 20 ms\r\nError \"s\"[1] .5\nError \"s\" [2] 0.5", Path::new("script"), &file.net)
        .unwrap();
    assert_eq!(file.script, script);
    assert_ne!(file.script, Script::default());
}

#[test]
fn includes_are_followed_but_not_for_ever() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(folder.join("pair.net"), PAIR).unwrap();
    std::fs::write(folder.join("loop.net"), "include \"loop.net\"").unwrap();
    assert_eq!(NetFile::parse("include \"pair.net\"", &folder.join("top.net")), parse(PAIR));
    assert!(NetFile::read(&folder.join("loop.net")).unwrap_err().to_string().contains("include itself"));
}
