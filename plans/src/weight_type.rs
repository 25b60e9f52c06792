//! The types of weight, and the size of their blocks.

/// How a tensor's values are coded, by the names that GGUF uses.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WeightType {
    F32,
    F16,
    BF16,
    Q2_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    IQ4_NL,
    MXFP4,
    NVFP4,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ1_S,
    IQ1_M,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
    IQ4_XS,
}

impl WeightType {
    #[rustfmt::skip]
    pub const ALL: [Self; 25] = [
        Self::F32, Self::F16, Self::BF16, Self::Q2_0, Self::Q4_0, Self::Q4_1, Self::Q5_0, Self::Q5_1, Self::Q8_0,
        Self::IQ4_NL, Self::MXFP4, Self::NVFP4, Self::Q2_K, Self::Q3_K, Self::Q4_K, Self::Q5_K, Self::Q6_K,
        Self::IQ1_S, Self::IQ1_M, Self::IQ2_XXS, Self::IQ2_XS, Self::IQ2_S, Self::IQ3_XXS, Self::IQ3_S, Self::IQ4_XS,
    ];

    /// The values and the bytes in one block, as a GGUF file stores it.
    pub const fn block(self) -> (u32, u32) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q2_0 => (64, 18),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::MXFP4 => (32, 17),
            Self::NVFP4 => (64, 36),
            Self::Q2_K => (256, 84),
            Self::Q3_K | Self::IQ3_S => (256, 110),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::IQ1_S => (256, 50),
            Self::IQ1_M => (256, 56),
            Self::IQ2_XXS => (256, 66),
            Self::IQ2_XS => (256, 74),
            Self::IQ2_S => (256, 82),
            Self::IQ3_XXS => (256, 98),
            Self::IQ4_XS => (256, 136),
        }
    }

    /// The bytes of a row of `columns` values in a GGUF file.
    pub const fn row_bytes(self, columns: u32) -> u64 {
        let (values, bytes) = self.block();
        (columns / values) as u64 * bytes as u64
    }
}
