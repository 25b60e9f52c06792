//! Which instructions the CPU has, and the entry into code compiled for them.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    Portable,
    /// With FMA and F16C.
    Avx2,
    /// The same with AVX-VNNI.
    AvxVnni,
    /// With BW, DQ, VL and VNNI.
    Avx512,
    /// The same with VBMI.
    Avx512Vbmi,
    /// With the dot product extension.
    Neon,
}

impl InstructionSet {
    /// Slowest first, on any one CPU.
    pub const ALL: [Self; 6] = [Self::Portable, Self::Avx2, Self::AvxVnni, Self::Avx512, Self::Avx512Vbmi, Self::Neon];

    /// The fastest that this CPU has.
    pub fn best() -> Self {
        Self::ALL.into_iter().rfind(|set| set.is_available()).unwrap_or(Self::Portable)
    }

    pub fn is_available(self) -> bool {
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => {
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
            }
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => Self::Avx2.is_available() && is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
                    && is_x86_feature_detected!("avx512vnni")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vbmi => Self::Avx512.is_available() && is_x86_feature_detected!("avx512vbmi"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            _ => false,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avxvnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vbmi => "avx512vbmi",
            Self::Neon => "neon",
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for InstructionSet {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|set| set.name() == name);
        known.ok_or_else(|| format!("the instruction sets are {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// An instruction set that this CPU is known to have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Supported(InstructionSet);

impl Supported {
    pub fn new(set: InstructionSet) -> Option<Self> {
        set.is_available().then_some(Self(set))
    }

    pub fn best() -> Self {
        Self(InstructionSet::best())
    }

    pub fn get(self) -> InstructionSet {
        self.0
    }
}

/// Turns `fn name<S>(arguments)` into `fn name(set: Supported, arguments)`, with the body compiled once for each
/// instruction set as `S`. One more type parameter may follow `S`.
///
/// AVX-VNNI and VBMI change little, so they run the code of the set that they extend, unless a `where` clause says that
/// the body uses them.
macro_rules! vectorised {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident<$S:ident $(, $T:ident: $bound:path)?>($($argument:ident: $type:ty),* $(,)?)
        $(-> $result:ty)? $(where (vnni: $vnni:expr, vbmi: $vbmi:expr))? $body:block
    )*) => {$(
        $(#[$attribute])*
        $visibility fn $name<$($T: $bound)?>(set: $crate::simd::Supported, $($argument: $type),*) $(-> $result)? {
            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters)]
            fn body<$S: $crate::simd::Simd, $($T: $bound)?>($($argument: $type),*) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c")]
            fn avx2<$($T: $bound)?>($($argument: $type),*) $(-> $result)? {
                body::<$crate::simd::avx2::Avx2<false>, $($T)?>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
            fn vnni<$($T: $bound)?>($($argument: $type),*) $(-> $result)? {
                body::<$crate::simd::avx2::Avx2<true>, $($T)?>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
            fn avx512<$($T: $bound)?>($($argument: $type),*) $(-> $result)? {
                body::<$crate::simd::avx512::Avx512<false>, $($T)?>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi")]
            fn vbmi<$($T: $bound)?>($($argument: $type),*) $(-> $result)? {
                body::<$crate::simd::avx512::Avx512<true>, $($T)?>($($argument),*)
            }

            #[cfg(target_arch = "aarch64")]
            #[target_feature(enable = "dotprod")]
            fn neon<$($T: $bound)?>($($argument: $type),*) $(-> $result)? {
                body::<$crate::simd::neon::Neon, $($T)?>($($argument),*)
            }

            #[inline(never)]
            fn portable<$($T: $bound)?>($($argument: $type),*) $(-> $result)? {
                body::<$crate::simd::portable::Portable, $($T)?>($($argument),*)
            }

            use $crate::simd::InstructionSet as Set;
            // SAFETY: `Supported` proves that the CPU has the features of its set, and of the one that it extends.
            unsafe {
                match set.get() {
                    #[cfg(target_arch = "x86_64")]
                    Set::AvxVnni if const { false $(|| $vnni)? } => vnni::<$($T)?>($($argument),*),
                    #[cfg(target_arch = "x86_64")]
                    Set::Avx2 | Set::AvxVnni => avx2::<$($T)?>($($argument),*),
                    #[cfg(target_arch = "x86_64")]
                    Set::Avx512Vbmi if const { false $(|| $vbmi)? } => vbmi::<$($T)?>($($argument),*),
                    #[cfg(target_arch = "x86_64")]
                    Set::Avx512 | Set::Avx512Vbmi => avx512::<$($T)?>($($argument),*),
                    #[cfg(target_arch = "aarch64")]
                    Set::Neon => neon::<$($T)?>($($argument),*),
                    _ => portable::<$($T)?>($($argument),*),
                }
            }
        }
    )*};
}
pub(crate) use vectorised;
