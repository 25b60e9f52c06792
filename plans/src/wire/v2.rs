//! Format 2, which `stratac` writes.

use super::{Convert, enums, live, structs};
use std::ops::Range;

type BufferId = u32;
type Hash = [u8; 32];

structs! {
    written;

    Plan {
        abi: Abi, model: Model, target: Target, files: Vec<WeightFile>, arenas: Vec<Arena>, buffers: Vec<Buffer>,
        ports: Ports, kernels: Vec<Kernel>, programs: Vec<Program>, text: Text, vision: Option<Vision>
    } + { format_version: 2 }
    Abi { version: u32, rollback: u32, mailbox_rows: u32 }
    Model { name: String, vocabulary: u32, context: u32, sequences: u32, pool: u32 }
    Ports {
        control: BufferId, history: BufferId, fault: BufferId, top_k: BufferId, logits: BufferId,
        conversations: BufferId
    }
    Target {
        devices: Vec<Device>, host: Host, precision: Precision, checked: bool, nvrtc: Option<(u32, u32)>,
        build_command: String
    }
    Device {
        name: String, arch: u32, cubin_arch: u32, multiprocessors: u32, shared_bytes_per_block: u32,
        gigabytes_per_second: u32, unified: bool, budget_bytes: u64, overhead_bytes: u64
    }
    Host { os: Os, cpu: Cpu, budget_bytes: u64, pinned_budget_bytes: u64, overhead_bytes: u64 }
    WeightFile { path: String, bytes: u64, identity: Hash, identity_bytes: u64 }
    Arena { name: String, place: Place, bytes: u64 }
    Buffer { name: String, arena: u32, offset: u64, bytes: u64, role: Role }
    Contents { file: u32, offset: u64, hashes: Vec<Hash>, in_place: bool }
    Program { kind: ProgramKind, capacity: u32, operations: Vec<Operation>, steps: Vec<Step>, stages: Vec<Range<u32>> }
    Operation { name: String, layer: Option<u32>, op: Op }
    Step { operation: Option<u32>, queue: Queue, action: Action, accesses: Vec<Access> }
    Launch { kernel: u32, grid: [Count; 3], scalars: [u32; 4], dependent: bool, traffic: Extent, flops_per_token: u64 }
    Count { fixed: u32, per_token: u32, divisor: u32 }
    Access { buffer: BufferId, mode: Mode, offset: u64, extent: Extent }
    Extent { fixed: u64, per_token: u32, per_span: u32, span: u32 }
    Kernel {
        name: String, variant: String, arch: u32, threads: u32, dynamic_shared_bytes: u32, resources: Resources
    } + { image: Vec::new() }
    Resources { registers: u32, static_shared_bytes: u32, local_bytes: u32 }
    Text { vocabulary: Vocabulary, chat_template: Option<String>, sampling: SamplingDefaults }
    Vocabulary {
        splitter: String, tokens: Vec<String>, kinds: Vec<TokenKind>, merges: Vec<String>, normalize_nfc: bool,
        begin: Option<u32>, add_begin: bool, ends: Vec<u32>
    }
    SamplingDefaults { temperature: Option<f32>, top_k: Option<u32>, top_p: Option<f32>, min_p: Option<f32> }
    Shape { format: WeightType, rows: u32, columns: u32, scaled: bool, layout: WeightLayout }
    Matrix { buffer: BufferId, shape: Shape }
    Residual { buffer: BufferId, streams: u32, width: u32 }
    Update { residual: Residual, weights: Option<BufferId>, scale: f32 }
    Projection { matrix: Matrix, output: BufferId }
    RmsNorm { input: Residual, norm_weight: BufferId, epsilon: f32, output: BufferId, output_f32: bool }
    Embed { history: BufferId, table: Matrix, scale: f32, images: Option<BufferId>, output: Residual }
    HyperConnection {
        input: Residual, norm_weight: BufferId, epsilon: f32, down: Matrix, up: Matrix, inject: Option<Projection>,
        output: BufferId
    }
    Linear { input: BufferId, projections: Vec<Projection>, scale: f32 }
    LinearAdd { input: BufferId, matrix: Matrix, update: Update }
    DeltaNet {
        key_heads: u32, value_heads: u32, head_width: u32, taps: u32, epsilon: f32, gate_activation: Activation,
        qkv: BufferId, gate: BufferId, alpha: BufferId, beta: BufferId, convolution: BufferId,
        decay_rate: BufferId, decay_bias: BufferId, norm_weight: BufferId, ring: BufferId, state: BufferId,
        pending: BufferId, output: BufferId
    }
    Attention {
        kv_heads: u32, head_width: u32, epsilon: f32, rope: Rope, keys: BufferId, values: BufferId,
        key_norm: Option<BufferId>, cache: BufferId, format: KvFormat, indexer: Option<Indexer>,
        queries: Option<Queries>, paging: Option<Paging>
    }
    Paging { pages: u32, pool: BufferId, directory: BufferId, staged: Option<BufferId> }
    Queries {
        heads: u32, input: BufferId, gated: bool, norm_weight: Option<BufferId>, scale: f32, selection: Option<Selection>,
        output: BufferId
    }
    Indexer {
        width: u32, block: u32, raw_keys: BufferId, norm_weight: BufferId, ring: BufferId, rope_ring: Option<BufferId>,
        block_keys: BufferId
    }
    Selection { heads: u32, kept: u32, queries: BufferId, norm_weight: BufferId, blocks: BufferId }
    Rope { pairs: Vec<RopePair>, interleaved: bool, magnitude: f32, factors: Option<BufferId> }
    RopePair { frequency: f64, axis: u32 }
    FeedForward { input: BufferId, routed: Option<Routed>, dense: Option<Dense>, update: Update }
    Routed { router: Matrix, used: u32, experts: BufferId, gate: Shape, up: Shape, down: Shape, chosen: BufferId }
    Dense { gate: Matrix, up: Matrix, down: Matrix, output_gate: Option<Matrix> }
    NgramGather {
        history: BufferId, table: BufferId, format: WeightType, rows: u64, row_width: u32,
        table_scale: Option<BufferId>, boundary: u32, multipliers: Vec<u64>, heads: Vec<NgramHead>, output: BufferId
    }
    NgramHead { order: u32, offset: u64, size: u64 }
    NgramAdd {
        residual: Residual, epsilon: f32, keys: BufferId, value: BufferId, key_norm: BufferId, query_norm: BufferId,
        convolution_norm: BufferId, convolution: BufferId, taps: u32, dilation: u32, ring: BufferId
    }
    GatherRows { input: BufferId, rows: u32, output: Residual }
    TopK { logits: BufferId, vocabulary: u32, output: BufferId }
    DraftInput {
        history: BufferId, table: Matrix, images: Option<BufferId>, epsilon: f32, embedding_norm: BufferId,
        hidden_norm: BufferId, ring: BufferId, hidden: Option<BufferId>, matrix: Matrix, output: Residual
    }
    KeepHidden { input: Residual, ring: BufferId }
    Vision {
        token: u32, resizing: Resizing, patch: u32, merge: u32, mean: [f32; 3], deviation: [f32; 3],
        grid_positions: bool, width: u32, ports: VisionPorts
    }
    VisionPorts { pixels: BufferId, encoded: BufferId, embeddings: BufferId }
    LayerNorm {
        patches: u32, width: u32, epsilon: f32, input: BufferId, weight: BufferId, bias: BufferId, output: BufferId,
        stride: u32
    }
    Affine { patches: u32, input: BufferId, matrix: Matrix, bias: Option<BufferId>, epilogue: Epilogue, output: BufferId }
    PositionEmbedding { merge: u32, width: u32, side: u32, table: BufferId, residual: BufferId }
    PatchAttention { merge: u32, heads: u32, head_width: u32, rope: Rope, qkv: BufferId, output: BufferId }
}

enums! {
    written;

    Os { Linux, Windows }
    Cpu { X86_64, X86_64V3, X86_64V4, Aarch64 }
    Precision { Fast, Float }
    Place { Host, Pinned, Mapped { file: u32 }, Gpu { device: u32 }, PartlyPinned { bytes: u64 } }
    Role {
        Weight(Contents), Scratch, Exchange, PerPosition { bytes: u32, span: u32 }, Recurrent,
        Slots { experts: BufferId, slot_bytes: u32 }, Directory { of: BufferId }
    }
    ProgramKind { Decode, Prefill, Head, Draft, Peer, Encode }
    Queue { Host, Gpu { device: u32, stream: u32 } }
    Action { Host, Launch(Launch), Copy, Signal { event: u32 }, Wait { event: u32 }, Experts(ExpertStep) }
    Mode { Read, Write, Update }
    ExpertStep { Serve, Fetch, Stage, Share }
    TokenKind { Normal, Control, UserDefined, Unused }
    WeightType {
        F32, F16, BF16, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4, NVFP4, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S,
        IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS
    }
    Op {
        Embed(Embed), RmsNorm(RmsNorm), HyperConnection(HyperConnection), Linear(Linear), LinearAdd(LinearAdd), DeltaNet(DeltaNet),
        Attention(Attention), FeedForward(FeedForward), NgramGather(NgramGather), NgramAdd(NgramAdd), GatherRows(GatherRows),
        TopK(TopK), DraftInput(DraftInput), KeepHidden(KeepHidden), LayerNorm(LayerNorm), Affine(Affine),
        PositionEmbedding(PositionEmbedding), PatchAttention(PatchAttention)
    }
    KvFormat { F16, Int8, Q4 }
    WeightLayout { Tiled }
    Epilogue { Store, Add, Narrow, Gelu, GeluTanh }
    Resizing { Area { least: u32, most: u32 }, Tiles { side: u32, longest: u32 } }
    Activation { Sigmoid, Silu }
}
