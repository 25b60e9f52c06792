//! Builds one launch. A kernel's source is the constants given here, followed by its hand-written body.

use super::lowering::Lowering;
use super::{Call, KernelSource, Unsupported, require_at_most, watchdog};
use std::fmt::{Display, Write};
use std::sync::OnceLock;
use strata_plan::abi::MAX_ARGUMENTS;
use strata_plan::op::{Matrix, Shape, Update, WeightLayout};
use strata_plan::{Access, BufferId, Count, Extent, Mode, WeightType};
use strata_quant::codebook;
use strata_quant::layout::{Layout, factor_offset};

/// Registers of one multiprocessor, on every supported GPU.
pub const REGISTER_FILE: u32 = 65_536;
/// Smaller tables are part of the decoders themselves.
const STAGED_CODEBOOK_BYTES: usize = 1024;

pub struct Kernel<'a> {
    lowering: &'a Lowering<'a>,
    name: &'static str,
    file: &'static str,
    threads: u32,
    registers: u32,
    definitions: String,
    variant: Vec<String>,
    /// The types defined so far, with their names.
    shapes: Vec<(Shape, String)>,
    /// Where each codebook in use is in shared memory.
    codebooks: Vec<(WeightType, u32)>,
    shared_bytes: u32,
    accesses: Vec<Access>,
    streamed_bytes: Option<Extent>,
    scalars: [u32; 4],
    flops_per_token: u64,
}

/// One dimension of a grid.
pub trait Dimension {
    fn count(self) -> Count;
}

impl Dimension for u32 {
    fn count(self) -> Count {
        Count::fixed(self)
    }
}

impl Dimension for Count {
    fn count(self) -> Count {
        self
    }
}

impl<'a> Kernel<'a> {
    pub fn new(lowering: &'a Lowering<'a>, name: &'static str, file: &'static str, threads: u32) -> Self {
        let extent = lowering.pass.control_extent();
        Self {
            lowering,
            name,
            file,
            threads,
            registers: 255,
            definitions: String::new(),
            variant: Vec::new(),
            shapes: Vec::new(),
            codebooks: Vec::new(),
            shared_bytes: 0,
            accesses: vec![Access { buffer: lowering.pass.control, mode: Mode::Read, offset: 0, extent }],
            streamed_bytes: None,
            scalars: [0; 4],
            flops_per_token: 0,
        }
    }

    pub fn line(mut self, line: impl Display) -> Self {
        let _ = writeln!(self.definitions, "{line}");
        self
    }

    pub fn constant(self, name: &str, value: impl Into<u64>) -> Self {
        let value = value.into();
        self.line(format_args!("constexpr {} {name} = {value};", if value >> 32 == 0 { "u32" } else { "u64" }))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.line(format_args!("constexpr float {name} = {value:e}f;"))
    }

    /// Adds to what profiles and plans call this variant.
    pub fn note(mut self, note: impl Display) -> Self {
        self.variant.push(note.to_string());
        self
    }

    /// Asks the compiler to stay within this many registers a thread, so that more blocks run side by side.
    pub fn registers(mut self, registers: u32) -> Self {
        self.registers = registers;
        self
    }

    pub fn scalar(mut self, index: usize, value: u32) -> Self {
        self.scalars[index] = value;
        self
    }

    pub fn flops(mut self, per_token: u64) -> Self {
        self.flops_per_token += per_token;
        self
    }

    /// The bytes that the launch must fetch, where data decides which they are.
    pub fn streams(mut self, bytes: Extent) -> Self {
        self.streamed_bytes = Some(bytes);
        self
    }

    /// Sets aside shared memory as `NAME_AT` and `NAME_BYTES`. The kernel asserts that this is enough for it.
    pub fn shared(mut self, name: &str, bytes: u32) -> Self {
        let offset = self.shared_bytes;
        self.shared_bytes = (offset + bytes).next_multiple_of(128);
        self.constant(&format!("{name}_AT"), offset).constant(&format!("{name}_BYTES"), bytes)
    }

    pub fn read(self, name: &str, buffer: impl Into<Option<BufferId>>) -> Self {
        self.argument(name, buffer.into(), Mode::Read)
    }

    pub fn write(self, name: &str, buffer: impl Into<Option<BufferId>>) -> Self {
        self.argument(name, buffer.into(), Mode::Write)
    }

    pub fn update(self, name: &str, buffer: impl Into<Option<BufferId>>) -> Self {
        self.argument(name, buffer.into(), Mode::Update)
    }

    /// Multiplies by a matrix: defines its type, and its argument under the type's name in capitals.
    pub fn matrix(self, name: &str, argument: &str, matrix: Matrix) -> Self {
        self.shape(name, matrix.shape).read(argument, matrix.buffer).flops(product_flops(matrix.shape))
    }

    /// The same for a matrix that may be missing; the kernel's dead branch then compiles against `stand_in`.
    pub fn optional_matrix(self, name: &str, argument: &str, matrix: Option<Matrix>, stand_in: &str) -> Self {
        match matrix {
            Some(matrix) => self.matrix(name, argument, matrix),
            None => self.line(format_args!("using {name} = {stand_in};")).read(argument, None),
        }
    }

    /// The arguments and constants of an update of the residual.
    pub fn updates(self, update: Update) -> Self {
        self.update("RESIDUAL", update.residual.buffer)
            .read("STREAM_WEIGHTS", update.weights)
            .constant("STREAMS", update.residual.streams)
            .constant("WIDTH", update.residual.width)
            .float("UPDATE_SCALE", update.scale)
    }

    /// Defines the type that `matrix.cuh` calls M.
    pub fn shape(mut self, name: &str, shape: Shape) -> Self {
        let Shape { format, rows, columns, scaled, layout: WeightLayout::Tiled } = shape;
        self = self.note(format_args!("{format:?} {columns}x{rows}"));
        // Matrices of one shape are of one type, and so can share code.
        if let Some((_, earlier)) = self.shapes.iter().find(|(defined, _)| *defined == shape) {
            let alias = format!("using {name} = {earlier};");
            return self.line(alias);
        }
        self.shapes.push((shape, name.into()));
        let Layout { code_lines, extra, sub, block_extra, scale, block_values } = Layout::of(format);
        let planes = Layout::of(format).planes(columns);
        let codebook_bytes = staged_codebook_bytes(format);
        let (codebook_at, table) = match codebook_bytes {
            0 => (0, String::new()),
            _ => (
                self.stage_codebook(format),
                format!("static DEVICE const void* codebook() {{ return CODEBOOK_{format:?}; }}"),
            ),
        };
        self.line(format_args!(
            "struct {name} {{ static constexpr Format FORMAT = {format:?}; static constexpr u32 ROWS = {rows}, \
             COLUMNS = {columns}, CODE_LINES = {code_lines}, EXTRA = {extra}, SUB = {sub}, BLOCK_EXTRA = {block_extra}, \
             SCALE = {scale}, BLOCK_VALUES = {block_values}, EXTRA_AT = {}, SUB_AT = {}, BLOCK_EXTRA_AT = {}, \
             SCALE_AT = {}, TILE_BYTES = {}, CODEBOOK_BYTES = {codebook_bytes}, CODEBOOK_AT = {codebook_at}; \
             static constexpr u64 FACTOR_AT = {}; {table} }};",
            planes.extra,
            planes.sub,
            planes.block_extra,
            planes.scale,
            planes.tile_bytes,
            if scaled { factor_offset(shape) } else { 0 },
        ))
    }

    /// Room for `select_largest` in `selection.cuh`.
    pub fn selection_room(self, most_keys: u32) -> Self {
        let bitmap_words = most_keys.div_ceil(32).next_multiple_of(self.threads);
        let words = 2 * (self.threads / 32) + 4 + 2048 + 2 * bitmap_words;
        self.shared("SELECTION", 4 * words)
    }

    /// Room for `choose_experts` in `routing.cuh`, if the block's first `warps` warps call it.
    pub fn routing_room(self, experts: u32, warps: u32) -> Self {
        self.constant("ROUTING_WARPS", warps).shared("ROUTING", routing_bytes(experts, warps))
    }

    pub fn call(self, [x, y, z]: [u32; 3]) -> Result<Call, Unsupported> {
        self.launch(x, y, z)
    }

    pub fn launch(self, x: impl Dimension, y: impl Dimension, z: impl Dimension) -> Result<Call, Unsupported> {
        let Lowering { pass, tuning, .. } = self.lowering;
        let Self { name, file, threads, definitions, .. } = &self;
        require_at_most(&format!("the thread count of {name}"), *threads, 1024)?;
        require_at_most(
            &format!("the shared memory of {name}"),
            self.shared_bytes,
            pass.device.shared_bytes_per_block,
        )?;
        require_at_most(
            &format!("the argument count of {name}"),
            self.accesses.len() as u32,
            MAX_ARGUMENTS as u32 - 1,
        )?;
        let blocks = tuning.blocks_at_once(*threads, self.registers);
        let source = format!(
            "#define MMA_DEPTH {}\n#define HAS_ASYNC_COPY {}\n#define HAS_DEPENDENT_LAUNCH {}\n\
             #define WEIGHTS_PASS_ONCE {}\n\
             #include \"prelude.cuh\"\n#define ENTRY KERNEL({name}, THREADS, {})\n\
             constexpr bool CHECKED = {};\nconstexpr u32 THREADS = {threads};\n\
             {definitions}#include \"{file}.cuh\"\n",
            tuning.mma_depth,
            u32::from(tuning.async_copy),
            u32::from(tuning.dependent_launch),
            u32::from(!pass.prefill),
            if self.registers == 255 || pass.checked { 1 } else { blocks.clamp(1, 16) },
            pass.checked,
        );
        let traffic = self.streamed_bytes.unwrap_or_else(|| traffic(self.lowering, &self.accesses[1..]));
        let flops = self.flops_per_token as f64 * f64::from(pass.capacity);
        Ok(Call {
            kernel: KernelSource {
                name,
                variant: self.variant.join(", "),
                source,
                threads: *threads,
                dynamic_shared_bytes: self.shared_bytes,
            },
            grid: [x.count(), y.count(), z.count()],
            scalars: self.scalars,
            dependent: tuning.dependent_launch && !pass.prefill,
            traffic,
            seconds: watchdog::seconds(pass.device, flops, traffic.at(pass.context, pass.capacity) as f64),
            flops_per_token: self.flops_per_token,
            accesses: self.accesses,
        })
    }

    pub fn argument(mut self, name: &str, buffer: Option<BufferId>, mode: Mode) -> Self {
        let Some(buffer) = buffer else { return self.line(format_args!("constexpr u32 {name} = ABSENT;")) };
        let index = self.accesses.len() as u32;
        self.accesses.push(Access { buffer, mode, offset: 0, extent: self.lowering.extent(buffer) });
        self.constant(name, index)
    }

    fn stage_codebook(&mut self, format: WeightType) -> u32 {
        if let Some(&(_, offset)) = self.codebooks.iter().find(|(staged, _)| *staged == format) {
            return offset;
        }
        let offset = self.shared_bytes;
        self.shared_bytes += staged_codebook_bytes(format);
        self.codebooks.push((format, offset));
        self.definitions.push_str(codebook_definition(format));
        offset
    }
}

/// Written once for each type, since a fit lowers thousands of kernels that have one.
fn codebook_definition(format: WeightType) -> &'static str {
    static DEFINITIONS: [OnceLock<String>; WeightType::ALL.len()] = [const { OnceLock::new() }; _];
    DEFINITIONS[format as usize].get_or_init(|| {
        let words = codebook(format).as_chunks::<8>().0.iter();
        let words: String = words.map(|word| format!("{:#x},", u64::from_le_bytes(*word))).collect();
        format!("alignas(16) DEVICE_TABLE u64 CODEBOOK_{format:?}[] = {{{words}}};\n")
    })
}

pub fn routing_bytes(experts: u32, warps: u32) -> u32 {
    8 * warps * (experts + 66).next_multiple_of(2)
}

pub fn staged_codebook_bytes(format: WeightType) -> u32 {
    let bytes = codebook(format).len();
    if bytes >= STAGED_CODEBOOK_BYTES { bytes as u32 } else { 0 }
}

pub fn product_flops(shape: Shape) -> u64 {
    2 * u64::from(shape.rows) * u64::from(shape.columns)
}

/// Per-position buffers are left out, since a launch touches little of what it may.
fn traffic(lowering: &Lowering, accesses: &[Access]) -> Extent {
    accesses.iter().fold(Extent::fixed(0), |sum, access| {
        let passes = 1 + u32::from(access.mode == Mode::Update);
        let extent = lowering.extent_of_one_sequence(access.buffer);
        Extent {
            fixed: sum.fixed + u64::from(passes) * extent.fixed,
            per_token: sum.per_token + passes * extent.per_token,
            ..sum
        }
    })
}
