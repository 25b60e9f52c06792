use super::*;
use strata_plan::op::*;

/// Rounding to 8 bits leaves an error of 1 in 254 in uniform values.
const TOLERANCES: [(Precision, f32); 2] = [(Precision::Float, 2e-6), (Precision::Fast, 6e-3)];

#[test]
fn every_type_multiplies() {
    for format in WeightType::ALL {
        let mut bench = Bench::default();
        let ((matrix, rows), input) = (bench.matrix(format, 37, 512), bench.values(141 * 512));
        let expected: Vec<f32> = input.chunks(512).flat_map(|input| scaled(&product(&rows, input), 0.5)).collect();
        let output = bench.zeros(141 * 37);
        let op = Op::Linear(Linear {
            input: bench.add_halves(&input),
            projections: vec![Projection { matrix, output }],
            scale: 0.5,
        });
        for (precision, tolerance) in TOLERANCES {
            for mut cpu in cpus(&op, 141, 141, precision) {
                for tokens in [1, 141] {
                    bench.set(output, &[f32::NAN; 141 * 37]);
                    bench.run(&mut cpu, &op, 0, tokens, true).unwrap();
                    assert_close(
                        &bench.get(output)[..tokens * 37],
                        &expected[..tokens * 37],
                        tolerance,
                        &cpu,
                        (format, tokens),
                    );
                }
            }
        }
    }
}

#[test]
fn byte_products_do_not_saturate() {
    for format in WeightType::ALL {
        let (mut bench, columns) = (Bench::default(), 256);
        let ((matrix, rows), output) = (bench.matrix(format, 16, columns), bench.zeros(16 * 16));
        // Each token is exact in 8 bits, and gives one row its largest product.
        let input: Vec<f32> = rows.iter().flatten().map(|weight| weight.signum()).collect();
        let expected: Vec<f32> = input.chunks(columns as usize).flat_map(|input| product(&rows, input)).collect();
        let op = Op::Linear(Linear {
            input: bench.add_halves(&input),
            projections: vec![Projection { matrix, output }],
            scale: 1.0,
        });
        for mut cpu in cpus(&op, 16, 16, Precision::Fast) {
            bench.run(&mut cpu, &op, 0, 16, true).unwrap();
            assert_close(bench.get(output), &expected, 2e-6, &cpu, format);
        }
    }
}

#[test]
fn rounding_to_bytes_hides_nothing_that_is_not_finite() {
    let mut bench = Bench::default();
    let (matrix, output) = (bench.matrix(WeightType::Q8_0, 1, 32).0, bench.zeros(64));
    let mut input = bench.values(64 * 32);
    for token in 0..64 {
        input[32 * token + token % 32] = if token < 32 { f32::NAN } else { f32::NEG_INFINITY };
    }
    let op = Op::Linear(Linear {
        input: bench.add_halves(&input),
        projections: vec![Projection { matrix, output }],
        scale: 1.0,
    });
    for mut cpu in cpus(&op, 64, 64, Precision::Fast) {
        bench.run(&mut cpu, &op, 0, 64, true).unwrap();
        assert!(bench.get::<f32>(output).iter().all(|product| !product.is_finite()));
    }
}

fn network([gate, up, down]: &[Rows; 3], input: &[f32]) -> Vec<f32> {
    let hidden = product(gate, input).into_iter().zip(product(up, input)).map(|(gate, up)| gate * sigmoid(gate) * up);
    product(down, &hidden.collect::<Vec<_>>())
}

#[test]
fn experts_join_the_residual_or_run_as_given_jobs() {
    use WeightType::*;
    let (mut bench, tokens, width) = (Bench::default(), 260, 192);
    let (mut blobs, mut shapes, mut experts) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..5 {
        experts.push([(Q2_0, 96, 192), (Q8_0, 96, 192), (IQ4_NL, 192, 96)].map(|(format, rows, columns)| {
            let (shape, bytes, rows) = bench.weights(format, rows, columns);
            blobs.extend(bytes);
            shapes.push(shape);
            rows
        }));
    }
    let [router, gate, up, down, output_gate] =
        [(F32, 5, 192), (F16, 32, 192), (Q4_1, 32, 192), (BF16, 192, 32), (F32, 1, 192)]
            .map(|(format, rows, columns)| bench.matrix(format, rows, columns));
    let (input, start, weights) =
        (bench.values(tokens * width), bench.values(tokens * 2 * width), bench.values(tokens * 2));
    let (chosen, residual, halves) = (bench.zeros(tokens * 3), bench.add(&start), bench.add_halves(&input));
    let routed = Routed {
        router: router.0,
        used: 3,
        experts: bench.add(&blobs),
        gate: shapes[0],
        up: shapes[1],
        down: shapes[2],
        chosen,
    };
    let op = Op::FeedForward(FeedForward {
        input: halves,
        routed: Some(routed.clone()),
        dense: Some(Dense { gate: gate.0, up: up.0, down: down.0, output_gate: Some(output_gate.0) }),
        update: Update {
            residual: Residual { buffer: residual, streams: 2, width: 192 },
            weights: Some(bench.add(&weights)),
            scale: 9.0,
        },
    });

    let (dense, mut jobs, mut sums, mut expected) = ([gate.1, up.1, down.1], Vec::new(), Vec::new(), start.clone());
    for (token, input) in input.chunks(width).enumerate() {
        let (logits, mut sum) = (product(&router.1, input), vec![0.0; width]);
        let total: f32 = largest(&logits, 3).iter().map(|&expert| logits[expert].exp()).sum();
        for expert in largest(&logits, 3) {
            let weight = logits[expert].exp() / total;
            jobs.push(ExpertJob { token: token as u32, expert: expert as u32, weight });
            vector::add_scaled(&mut sum, weight, &network(&experts[expert], input));
        }
        sums.extend(&sum);
        vector::add_scaled(&mut sum, sigmoid(dot(&output_gate.1[0], input)), &network(&dense, input));
        for row in 2 * token..2 * token + 2 {
            vector::add_scaled(&mut expected[row * width..], 9.0 * weights[row], &sum);
        }
    }
    // Three roundings, of which the last is of values with long tails.
    for (precision, tolerance) in [(Precision::Float, 2e-6), (Precision::Fast, 2e-2)] {
        for mut cpu in cpus(&op, tokens, tokens, precision) {
            for count in [1, tokens] {
                bench.set(residual, &start);
                bench.run(&mut cpu, &op, 0, count, true).unwrap();
                assert!(
                    jobs.iter().zip(&bench.get::<u32>(chosen)[..3 * count]).all(|(job, &expert)| job.expert == expert)
                );
                assert_close(
                    &bench.get(residual)[..count * 2 * width],
                    &expected[..count * 2 * width],
                    tolerance,
                    &cpu,
                    count,
                );

                let (mut output, input) = (vec![f32::NAN; count * width], &bench.get(halves)[..count * width]);
                cpu.run_experts(&routed, &blobs, &jobs[..3 * count], input, &mut output, &mut || ()).unwrap();
                assert_close(&output, &sums[..count * width], tolerance, &cpu, count);
                let stray = [ExpertJob { token: 0, expert: 5, weight: 1.0 }];
                let fault = Fault::Index { buffer: routed.experts, index: 5, limit: 5 };
                assert_eq!(cpu.run_experts(&routed, &blobs, &stray, input, &mut output, &mut || ()), Err(fault));
            }
        }
    }
}

#[test]
fn what_does_not_fit_is_a_fault() {
    let mut bench = Bench::default();
    let (table, history, buffer) =
        (bench.matrix(WeightType::Q8_0, 20, 32).0, bench.add(&[19u32, 20, 0, 0]), bench.zeros(64));
    let output = Residual { buffer, streams: 1, width: 32 };
    let embed = |output| Op::Embed(Embed { history, table, scale: 1.0, images: None, output });
    let cpu = &mut Cpu::new(1, InstructionSet::best(), Precision::Fast, 0).unwrap();
    assert_eq!(bench.run(cpu, &embed(output), 0, 1, false), Ok(()));
    assert_eq!(
        bench.run(cpu, &embed(output), 0, 2, false),
        Err(Fault::Index { buffer: table.buffer, index: 20, limit: 20 })
    );
    assert_eq!(
        bench.run(cpu, &embed(output), 4, 1, false),
        Err(Fault::Bounds { buffer: history, end: 20, declared: 16 })
    );
    let input = bench.zeros(3 * 32);
    assert_eq!(
        bench.run(cpu, &Op::GatherRows(GatherRows { input, rows: 3, output }), 0, 2, false),
        Err(Fault::Index { buffer: input, index: 3, limit: 3 })
    );

    let without_workspace =
        Op::Linear(Linear { input, projections: vec![Projection { matrix: table, output: buffer }], scale: 1.0 });
    let onto_itself = Op::GatherRows(GatherRows { input: buffer, rows: 2, output });
    for (op, tokens) in
        [(embed(Residual { width: 64, ..output }), 1), (embed(output), 0), (without_workspace, 1), (onto_itself, 1)]
    {
        assert!(matches!(bench.run(cpu, &op, 0, tokens, false), Err(Fault::Invalid(_))), "{op:?}");
    }
}

#[test]
fn the_top_k_are_sorted_and_notice_what_is_not_finite() {
    for vocabulary in [5, 64, 3001] {
        let mut bench = Bench::default();
        let row: Vec<f32> = bench.values(vocabulary).iter().map(|value| (value * 40.0).round()).collect();
        let mut logits = row.repeat(4);
        for (index, value) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().enumerate() {
            logits[(index + 2) * vocabulary - 2] = value;
        }
        let output = bench.add(&[<strata_plan::abi::TopK as bytemuck::Zeroable>::zeroed(); 4]);
        let op = Op::TopK(TopK { logits: bench.add(&logits), vocabulary: vocabulary as u32, output });
        let mut expected: Vec<_> = largest(&row, 64).into_iter().map(|token| (token as u32, row[token])).collect();
        expected.resize(64, (u32::MAX, f32::NEG_INFINITY));
        for mut cpu in cpus(&op, 4, 4, Precision::Float) {
            bench.run(&mut cpu, &op, 0, 4, false).unwrap();
            let (list, others) = bench.get::<strata_plan::abi::TopK>(output).split_first().unwrap();
            assert_eq!(list.tokens.into_iter().zip(list.logits).collect::<Vec<_>>(), expected);
            let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
            assert_close(&[list.log_sum_exp], &[total.ln() as f32], 1e-6, &cpu, vocabulary);
            assert!(others.iter().all(|list| !list.log_sum_exp.is_finite()));
        }
    }
}
