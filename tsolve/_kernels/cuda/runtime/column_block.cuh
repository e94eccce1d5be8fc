// A column block is COLUMN_BLOCK columns that one thread processes together, so that they share each matrix entry.
#pragma once
#include "warp.cuh"

template <class T, int N = COLUMN_BLOCK>
struct Each {
  T at[N];
};

using Values = Each<Value>;

// f of each column of the operands.
template <class F, class... T>
auto each(F f, const Each<T>&... operands) {
  Each<decltype(f(operands.at[0]...))> result;
#pragma unroll
  for (int j = 0; j < COLUMN_BLOCK; ++j) result.at[j] = f(operands.at[j]...);
  return result;
}

template <class To, class T> Each<To> cast(Each<T> a) { return each([](T a) { return To(a); }, a); }
template <class T> Each<T> operator+(Each<T> a, Each<T> b) { return each([](T a, T b) { return a + b; }, a, b); }
template <class T> Each<T> operator-(Each<T> a, Each<T> b) { return each([](T a, T b) { return a - b; }, a, b); }
template <class S, class T> auto operator*(Each<S> a, Each<T> b) { return each([](S a, T b) { return a * b; }, a, b); }
template <class S, class T> auto operator*(S a, Each<T> b) { return each([=](T b) { return a * b; }, b); }
template <class T> auto dot(Each<T> a, Each<T> b) { return each([](T a, T b) { return dot(a, b); }, a, b); }
template <class T> auto real_dot(Each<T> a, Each<T> b) { return each([](T a, T b) { return real_dot(a, b); }, a, b); }

// N neighbours in memory, moved by one instruction. Their address must be a multiple of their size.
template <class T, int N>
struct alignas(N * sizeof(T)) Aligned {
  Each<T, N> all;
};

template <int N = COLUMN_BLOCK, class T> Each<T, N> load_together(const T* at) {
  const Aligned<T, N> loaded = *reinterpret_cast<const Aligned<T, N>*>(at);
  return loaded.all;
}
template <class T, int N> void store_together(T* at, Each<T, N> all) { *reinterpret_cast<Aligned<T, N>*>(at) = {all}; }

// Lane i keeps the scalars of column i % COLUMN_BLOCK. So the scalar part of a recurrence is written, and costs, as if
// there were one column.
inline int own_column() { return threadIdx.x % COLUMN_BLOCK; }

template <class T> T own(T value) { return value; }

template <class T>
T own(Each<T> all) {
  T mine = all.at[0];
#pragma unroll
  for (int j = 1; j < COLUMN_BLOCK; ++j) mine = j == own_column() ? all.at[j] : mine;
  return mine;
}

template <class A, class B>
auto own(Pair<A, B> both) {
  return Pair<decltype(own(both.first)), decltype(own(both.second))>{own(both.first), own(both.second)};
}

// Collect the scalars of all columns from the lanes that keep them.
template <class T>
Each<T> spread(T mine) {
  if constexpr (COLUMN_BLOCK == 1) return {mine};
  Each<T> all;
#pragma unroll
  for (int j = 0; j < COLUMN_BLOCK; ++j) all.at[j] = from_lane(mine, j);
  return all;
}

// A bit for each column whose lanes pass true.
inline unsigned columns_where(bool mine) {
  return COLUMN_BLOCK == 1 ? mine : __ballot_sync(ALL_LANES, mine) & ((1 << COLUMN_BLOCK) - 1);
}
