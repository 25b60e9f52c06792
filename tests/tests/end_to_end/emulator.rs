//! The emulator itself: it computes what a GPU would, and shows the mistakes that it promises to show.

use half::f16;
use strata_cuda::KernelSource;
use strata_plan::abi::{Bound, KernelParameters, MAX_ARGUMENTS};
use strata_run::driver::{Driver, LaunchConfig, Result, Stream, Transfer};
use strata_tests::emulator::{EmulatedDriver, HostAssembler, Options, emulated_gpu};
use stratac::Assembler;

const WORDS: usize = 1024;
const SHARED_BYTES: u32 = 4096;

fn two_gpus() -> (EmulatedDriver, Stream) {
    let driver = EmulatedDriver::new(Options { gpus: vec![emulated_gpu(86, 1 << 20); 2], ..Options::default() });
    driver.make_current(driver.context(0).unwrap()).unwrap();
    let stream = driver.create_stream().unwrap();
    (driver, stream)
}

fn run_with(body: &str, threads: u32, home: usize, data: Vec<u32>) -> Result<Vec<u32>> {
    run_kernel(&format!("wait_for_earlier_kernels(); {body}"), threads, home, data)
}

/// Runs `body` in two blocks. It sees `t`, `shared`, and `data`, which is on the device `home`.
fn run_kernel(body: &str, threads: u32, home: usize, mut data: Vec<u32>) -> Result<Vec<u32>> {
    let source = format!(
        "#define HAS_ASYNC_COPY 1
        #define MMA_DEPTH 16
        #include \"primitives.cuh\"
        struct Parameters {{ u64 skipped[4]; u32* data; }};
        KERNEL(probe, 1024, 1) {{
            u32 t = thread_index(), *data = parameters.data, *shared = (u32*)shared_memory();
            {body}
        }}"
    );
    let kernel =
        KernelSource { name: "probe", variant: String::new(), source, threads, dynamic_shared_bytes: SHARED_BYTES };
    let (image, _) = HostAssembler::default().assemble(&kernel, 86).unwrap_or_else(|log| panic!("{log}"));

    let (driver, stream) = two_gpus();
    let (bytes, host) = (4 * data.len() as u64, data.as_mut_ptr() as usize);
    driver.make_current(driver.context(home as u32)?)?;
    let address = driver.allocate(bytes)?;
    driver.make_current(driver.context(0)?)?;
    let function = driver.load_function(&image, "probe")?;
    let config =
        LaunchConfig { function, grid: [2, 1, 1], threads, dynamic_shared_bytes: SHARED_BYTES, dependent: false };
    let parameters = KernelParameters {
        fault: driver.allocate_pinned(32)?.device,
        step: 0,
        argument_count: 1,
        scalars: [0; 4],
        addresses: [address; MAX_ARGUMENTS],
        bounds: [Bound { fixed: bytes, per_token: 0, per_span: 0, span: 1, writable: 1 }; MAX_ARGUMENTS],
    };
    // SAFETY: `data` outlives the work, which runs inside `is_idle`.
    unsafe {
        if home == 0 {
            driver.copy(stream, Transfer::ToDevice { from: host, to: address }, bytes)?;
        }
        driver.launch(stream, &config, &parameters)?;
        driver.is_idle(stream)?;
        driver.copy(stream, Transfer::ToHost { from: address, to: host }, bytes)?;
    }
    assert!(driver.is_idle(stream)?);
    Ok(data)
}

fn run(body: &str, threads: u32) -> Result<Vec<u32>> {
    run_with(body, threads, 0, vec![0; WORDS])
}

fn pair(low: f32, high: f32) -> u32 {
    u32::from(f16::from_f32(low).to_bits()) | u32::from(f16::from_f32(high).to_bits()) << 16
}

#[test]
fn barriers_and_collectives_hold_when_whole_warps_return() {
    let body = "if (t / 32 % 3 == 1) return;
        u32 sum = t;
        for (u32 mask = 16; mask; mask /= 2) sum += shuffle_xor(sum, mask);
        shared[t] = sum + warp_sum_unsigned(t) + warp_max_unsigned(t) + count_ones(ballot(t % 32 < 5)) + shuffle(t, 3);
        sync_block();
        data[t] = shared[(t + 96) % 960];";
    let data = run(body, 1024).unwrap();
    for t in (0..1024).filter(|t| t / 32 % 3 != 1) {
        let first = (t + 96) % 960 / 32 * 32;
        assert_eq!(data[t as usize], 2 * (32 * first + 496) + (first + 31) + 5 + (first + 3), "thread {t}");
    }
}

#[test]
fn fragments_multiply_as_matrices() {
    let a = |row: usize, depth: usize| ((row * 7 + depth * 3) % 11) as f32 - 5.0;
    let b = |depth: usize, column: usize| ((depth * 5 + column * column) % 13) as f32 - 6.0;
    let mut data = vec![0; WORDS];
    for lane in 0..32 {
        let (g, t) = (lane / 4, 2 * (lane % 4));
        let rows = [(g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8)].map(|(row, at)| pair(a(row, at), a(row, at + 1)));
        data[8 * lane..][..4].copy_from_slice(&rows);
        data[8 * lane + 4..][..2].copy_from_slice(&[t, t + 8].map(|at| pair(b(at, g), b(at + 1, g))));
    }
    let body = "float c[4] = {1, 1, 1, 1};
        u32 a[4];
        load_weight_words(a, data + 8 * t);
        for (int i = 0; i < 2; ++i) multiply_fragments(c, a, data[8 * t + 4], data[8 * t + 5]);
        for (int i = 0; i < 4; ++i) data[512 + (t / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = as_bits(c[i]);";
    let data = run_with(body, 32, 0, data).unwrap();
    for (index, &bits) in data[512..640].iter().enumerate() {
        let product: f32 = (0..16).map(|depth| a(index / 8, depth) * b(depth, index % 8)).sum();
        assert_eq!(f32::from_bits(bits), 1.0 + 2.0 * product, "element {index}");
    }
}

#[test]
fn pairs_round_once_and_bytes_permute_with_signs() {
    // 683 * 3 = 2049 lies halfway between two f16, and the addend is too small to show in an f32 sum.
    let body = "data[0] = pair_multiply_add(pack_half2(683, 683), pack_half2(3, 3), pack_half2(0x1p-20f, -0x1p-20f));
        data[1] = permute_bytes(0x03820100, 0x07060504, 0x7a92);";
    assert_eq!(run(body, 32).unwrap()[..2], [pair(2050.0, 2048.0), 0x07ff_0082]);
}

#[test]
fn shared_memory_is_poison_until_a_copy_is_waited_for() {
    let body = "data[4] = shared[8];
        start_copy(shared, data, data), close_copy_batch();
        start_copy(shared + 4, nullptr, data), close_copy_batch();
        wait_for_copies<1>();
        data[5] = shared[3], data[6] = shared[4];
        wait_for_copies<0>();
        data[7] = shared[4];";
    assert_eq!(run_with(body, 32, 0, vec![9; WORDS]).unwrap()[4..8], [u32::MAX, 9, u32::MAX, 0]);
}

#[test]
fn mistakes_are_named() {
    let cases = [
        ("if (t == 5) return; data[t] = shuffle(t, 0);", "deadlock: lanes ffffffdf wait at kernel.cpp:7"),
        ("if (t % 2) sync_block(); else sync_warp();", "deadlock"),
        ("if (t % 2) data[t] = shuffle(t, 0);\n else data[t] = ballot(t);", "the warp diverged"),
        ("shared[1000 + t] = 1;", "shared byte 4"),
        ("data[1000 + t] = 1;", "ILLEGAL_ADDRESS"),
        ("*(u64*)(data + 1 + 2 * t) = 1;", "MISALIGNED_ADDRESS"),
    ];
    for (body, expected) in cases {
        let cause = run(body, 64).unwrap_err().cause;
        assert!(cause.contains(expected) && cause.ends_with("in kernel probe"), "{body}: {cause}");
    }
    let cause = run_with("data[t] = 1;", 32, 1, vec![0; WORDS]).unwrap_err().cause;
    assert!(cause.contains("which is on device 1"), "{cause}");
}

#[test]
fn what_kernels_write_is_out_of_reach_before_the_wait() {
    let after = |prologue: &str| {
        run_kernel(&format!("{prologue} wait_for_earlier_kernels(); data[t] += shared[0];"), 1024, 0, vec![1; WORDS])
    };
    for prologue in [
        "shared[0] = data[t];",
        "if (block_x() == 1 && t == 700) data[0] = 1;",
        "start_copy(shared, data, true);",
        "if (t < 32) wait_for_earlier_kernels(); else shared[0] = data[0];",
    ] {
        let cause = after(prologue).unwrap_err().cause;
        assert!(cause.contains("before the wait") && cause.ends_with("in kernel probe"), "{prologue}: {cause}");
    }
    assert_eq!(after("prefetch_to_l2(data); shared[0] = 2; sync_block();").unwrap(), [5; WORDS]);
}

#[test]
fn only_events_order_streams_and_memory_runs_out() {
    for waits in [false, true] {
        let (driver, writer) = two_gpus();
        let (reader, event) = (driver.create_stream().unwrap(), driver.create_event(false).unwrap());
        let (address, mut word) = (driver.allocate(1 << 20).unwrap(), 1u32);
        assert!(driver.allocate(1).unwrap_err().cause.contains("OUT_OF_MEMORY"));
        // SAFETY: the word is allocated.
        unsafe { driver.zero(writer, address, 4) }.unwrap();
        driver.record(writer, event).unwrap();
        if waits {
            driver.wait(reader, event).unwrap();
        }
        // SAFETY: `word` outlives the copy, which runs inside `is_idle`.
        unsafe { driver.copy(reader, Transfer::ToHost { from: address, to: &raw mut word as usize }, 4).unwrap() };
        assert!(driver.is_idle(reader).unwrap());
        assert_eq!(word, if waits { 0 } else { u32::MAX });
    }
}
