//! A tensor, and its dtype and shape.

use std::sync::Arc;

use redpoll_sys::{Error, Result};

use crate::{DType, Data, Element, with_element};

/// NumPy's own limit.
const MAX_DIMENSIONS: usize = 64;

/// The library that a tensor came from, so that Python gets back the kind that it gave.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Home {
    /// A NumPy array.
    #[default]
    NumPy,
    /// A NumPy scalar, such as `np.float32(1)`.
    NumPyScalar,
    /// A PyTorch tensor, with its device unless that is the CPU. Devices are never stored or sent.
    Torch(Option<Arc<str>>),
    /// A JAX array, which comes back on JAX's default device.
    Jax,
}

impl Home {
    /// The variant for the framework `numpy`, `torch` or `jax`.
    pub fn of_framework(name: &str) -> Option<Self> {
        match name {
            "numpy" => Some(Self::NumPy),
            "torch" => Some(Self::Torch(None)),
            "jax" => Some(Self::Jax),
            _ => None,
        }
    }
}

/// All of a tensor but its elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    dtype: DType,
    shape: Box<[usize]>,
    is_complex: bool,
    pub(crate) home: Home,
}

impl Spec {
    /// Fails if the shape has over 64 dimensions, or more bytes than memory can address.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        if shape.len() > MAX_DIMENSIONS {
            let count = shape.len();
            return Err(Error::invalid(format!(
                "{count} dimensions; the limit is {MAX_DIMENSIONS}"
            )));
        }
        // As in NumPy, the other dimensions must not overflow even if one is zero.
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, n| bytes.checked_mul(*n.max(&1)));
        if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
            return Err(Error::invalid(format!("shape {shape:?} is too large")));
        }
        Ok(Self { dtype, shape: shape.into(), is_complex: false, home: Home::default() })
    }

    /// The spec of a complex64 tensor of `shape`. Its dtype is `F32`, and it has a further last dimension
    /// for the real and the imaginary part, so that it is combined like any other tensor.
    pub fn complex(shape: &[usize]) -> Result<Self> {
        Ok(Self { is_complex: true, ..Self::new(DType::F32, &[shape, &[2]].concat())? })
    }

    /// Whether it is [complex](Spec::complex).
    pub fn is_complex(&self) -> bool {
        self.is_complex
    }

    /// The name of the dtype as files and Python have it.
    #[doc(hidden)]
    pub fn outer_dtype(&self) -> &'static str {
        if self.is_complex { "complex64" } else { self.dtype.name() }
    }

    /// The shape as files and Python have it.
    #[doc(hidden)]
    pub fn outer_shape(&self) -> &[usize] {
        &self.shape[..self.shape.len() - usize::from(self.is_complex)]
    }

    /// The bytes of one element as files and Python have it: both parts, for a complex number.
    pub(crate) fn outer_element_size(&self) -> usize {
        self.dtype.size() * if self.is_complex { 2 } else { 1 }
    }

    /// The spec of a sum of such tensors. Integers and bools are summed as `int64`.
    #[doc(hidden)]
    pub fn of_sums(&self) -> Result<Self> {
        match self.dtype.is_float() {
            true => Ok(self.clone()),
            false => Ok(Self::new(DType::I64, &self.shape)?.at_home(self.home.clone())),
        }
    }

    /// Whether the first release can decode such a tensor.
    pub(crate) fn is_of_version_1(&self) -> bool {
        !self.is_complex && !self.dtype.is_float8() && self.home != Home::Jax
    }

    /// The elements' type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions; none for a scalar.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// How many elements there are.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// How many bytes the elements take.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// How this spec differs from `expected`, in the words of an error.
    #[doc(hidden)]
    pub fn difference_from(&self, expected: &Self) -> Option<String> {
        if self.outer_shape() != expected.outer_shape() {
            Some(format!(
                "has shape {:?}, expected {:?}",
                self.outer_shape(),
                expected.outer_shape()
            ))
        } else if (self.dtype, self.is_complex) != (expected.dtype, expected.is_complex) {
            Some(format!("has dtype {}, expected {}", self.outer_dtype(), expected.outer_dtype()))
        } else {
            None
        }
    }

    #[doc(hidden)]
    pub fn home(&self) -> &Home {
        &self.home
    }

    #[doc(hidden)]
    pub fn at_home(self, home: Home) -> Self {
        Self { home, ..self }
    }
}

/// An array of any dtype and shape: little-endian, in row-major order. Clones share the elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub(crate) spec: Spec,
    pub(crate) data: Data,
}

impl Tensor {
    /// A tensor of `values`, without a copy. Fails unless they fill `shape`.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self> {
        struct Values<T>(Vec<T>);
        impl<T: Element> AsRef<[u8]> for Values<T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        Self::from_data(Spec::new(T::DTYPE, shape)?, Data::from_owner(Values(values)))
    }

    /// A tensor over raw bytes, which need not be aligned. Fails unless they fill `spec`.
    pub fn from_data(spec: Spec, data: Data) -> Result<Self> {
        if spec.bytes() != data.len() {
            return Err(Error::invalid(format!(
                "{} {:?} takes {} bytes, but has {}",
                spec.dtype,
                spec.shape,
                spec.bytes(),
                data.len()
            )));
        }
        Ok(Self { spec, data })
    }

    /// The dtype and shape.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The raw bytes.
    pub fn data(&self) -> &Data {
        &self.data
    }

    #[doc(hidden)]
    pub fn at_home(self, home: Home) -> Self {
        Self { spec: self.spec.at_home(home), ..self }
    }

    /// The spec and the bytes.
    pub fn into_parts(self) -> (Spec, Data) {
        (self.spec, self.data)
    }

    /// A copy of the elements. Fails unless `T` is their type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.spec.dtype {
            let reason = format!("the tensor holds {}, not {}", self.spec.dtype, T::DTYPE);
            return Err(Error::invalid(reason));
        }
        let mut values = Vec::with_capacity(self.spec.elements());
        self.data.for_each_chunk(|_, chunk| {
            values.extend(chunk.chunks_exact(size_of::<T>()).map(T::read));
            Ok::<_, Error>(())
        })?;
        Ok(values)
    }

    /// The elements, each as the nearest `f64`.
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        with_element!(self.spec.dtype, T => Ok(self.to_vec::<T>()?.into_iter().map(T::widen).collect()))
    }
}
