// Arithmetic that reads the same for real and complex numbers of either precision.
//
// Kernels include no CUDA header, since a user's machine may have none. The launcher defines VALUE and INDEX,
// and passes every argument as eight bytes: a pointer, an int64 or a struct of those.
#pragma once

using int64 = long long;

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;

  Complex() = default;
  Complex(R re, R im = 0) : re(re), im(im) {}
  template <class Other>
  explicit Complex(Complex<Other> z) : re(z.re), im(z.im) {}

  friend Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  friend Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
  friend Complex operator*(R a, Complex b) { return {a * b.re, a * b.im}; }
  friend Complex operator/(Complex a, R b) { return {a.re / b, a.im / b}; }
  friend Complex operator/(Complex a, Complex b) {
    const R size = hypot(b.re, b.im);  // Dividing by it twice keeps |b|^2 from leaving the range.
    return a * Complex(b.re / size, -b.im / size) / size;
  }
  friend bool operator==(Complex a, Complex b) { return a.re == b.re && a.im == b.im; }
};

template <class R> R real_part(R x) { return x; }
template <class R> R real_part(Complex<R> z) { return z.re; }
template <class R> R conjugate(R x) { return x; }
template <class R> Complex<R> conjugate(Complex<R> z) { return {z.re, -z.im}; }
template <class R> R modulus(R x) { return fabs(x); }
template <class R> R modulus(Complex<R> z) { return hypot(z.re, z.im); }
template <class R> double widen(R x) { return x; }
template <class R> Complex<double> widen(Complex<R> z) { return Complex<double>(z); }

using Value = VALUE;
using Real = decltype(real_part(Value()));
using Wide = decltype(widen(Value()));
using Index = INDEX;

constexpr double EPSILON = sizeof(Real) == 4 ? 0x1p-23 : 0x1p-52;

inline int exponent_of(double x) {
  int exponent;
  frexp(x, &exponent);
  return exponent;
}

// conj(a) b, and its real part, in double precision.
template <class T> auto dot(T a, T b) { return conjugate(widen(a)) * widen(b); }
template <class T> double real_dot(T a, T b) { return real_part(dot(a, b)); }

// Several numbers that are summed together.
template <class A, class B>
struct Pair {
  A first;
  B second;
  friend Pair operator+(Pair a, Pair b) { return {a.first + b.first, a.second + b.second}; }
};

template <int N>
struct Doubles {
  double at[N];
  friend Doubles operator+(Doubles a, Doubles b) {
    for (int k = 0; k < N; ++k) a.at[k] += b.at[k];
    return a;
  }
};

constexpr int WARP = 32;

template <class T>
T shuffle_xor(T value, int distance) {
  int words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int& word : words) word = __shfl_xor_sync(~0u, word, distance);
  memcpy(&value, words, sizeof(T));
  return value;
}

// The sum over each group of `lanes` neighbouring lanes, or over every `stride`-th lane of the group. Both are
// powers of two. The whole warp must call it, and all lanes of a sum get the same bits.
template <class T>
T warp_sum(T value, int lanes = WARP, int stride = 1) {
  for (int distance = lanes / 2; distance >= stride; distance /= 2) value = value + shuffle_xor(value, distance);
  return value;
}

// Loads and stores of what an iteration touches only once. When STREAMING, it is the first to leave the caches.
template <class T> T load_evicting(const T* at) { return __ldcs(at); }
template <class R> Complex<R> load_evicting(const Complex<R>* at) { return {__ldcs(&at->re), __ldcs(&at->im)}; }
template <class T> T load_once(const T* at) { return STREAMING ? load_evicting(at) : *at; }

template <class T> void store_once(T* at, T value) { STREAMING ? __stcs(at, value) : void(*at = value); }
template <class R> void store_once(Complex<R>* at, Complex<R> value) { *at = value; }
