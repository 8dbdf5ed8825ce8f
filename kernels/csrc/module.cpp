// Python bindings. Shapes are trusted: excavate_kernels/backends/native.py is the only caller.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include "agreement.h"
#include "lloyd.h"
#include "nearest.h"
#include "ranking.h"
#include "seeding.h"
#include "silhouette.h"

namespace nb = nanobind;
using namespace excavate;

namespace {

template <class T>
using Out = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
template <class T>
using In = Out<const T>;
template <class T>
using PointArrays = std::tuple<In<T>, In<Index>, In<T>, std::optional<In<T>>>;

template <class T>
Points<T> unpack(const PointArrays<T>& arrays) {
  const auto& [x, sizes, origin, weights] = arrays;
  return {x.data(), sizes.data(), origin.data(), weights ? weights->data() : nullptr,
          Index(x.shape(0)), Index(x.shape(1)), Index(x.shape(2))};
}

template <class T>
Centres<T> unpack(const Out<T>& centres, const In<int32_t>& k) {
  return {centres.data(), k.data(), Index(centres.shape(1)), Index(centres.shape(2))};
}

void check_signals() {
  nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Binds a function of (Workers&, ...) as one of (threads, ...) that releases the GIL. A silent
// conversion would send results to a temporary copy, so none is allowed.
template <class Result, class... Arguments>
void bind(nb::module_& module, const char* name, Result (*function)(Workers&, Arguments...)) {
  module.def(
      name,
      [function](int threads, Arguments... arguments) {
        nb::gil_scoped_release released;
        Workers workers(threads, check_signals);
        return function(workers, arguments...);
      },
      nb::arg(), ((void)sizeof(Arguments), nb::arg().noconvert())...);
}

template <class T>
void bind_distances(nb::module_& m) {
  using P = const PointArrays<T>&;
  bind(m, "lloyd_step", +[](Workers& w, P points, Out<T> centres, In<int32_t> k, Out<int32_t> labels, Out<double> sums,
                            Out<T> bounds, Out<T> history, Out<T> shifts, Out<bool> emptied) {
    LloydStep<T>(w, unpack(points), unpack(centres, k), labels.data(), sums.data(), bounds.data(), history.data())
        .run(shifts.data(), emptied.data());
  });
  bind(m, "nearest", +[](Workers& w, P points, Out<T> centres, In<int32_t> k, Out<int32_t> labels, Out<T> distances) {
    nearest(w, unpack(points), unpack(centres, k), labels.data(), distances.data());
  });
  bind(m, "pairwise_distances", +[](Workers& w, P points, Out<T> table) {
    pairwise_distances(w, unpack(points), table.data());
  });
  bind(m, "seed_step", +[](Workers& w, P points, In<Index> candidates, In<double> uniforms, Out<T> closest, In<T> table,
                           Out<Index> seeds, Out<Index> drawn) {
    SeedStep<T>{w, unpack(points), Index(candidates.shape(1)), Index(candidates.shape(2)), Index(uniforms.shape(2)),
                candidates.data(), uniforms.data(), closest.data(), seeds.data(), drawn.data()}
        .run(table.size() ? table.data() : nullptr);
  });
  bind(m, "distance_sums", +[](Workers& w, P points, In<int32_t> labels, Out<T> sums) {
    distance_sums(w, unpack(points), labels.data(), sums.shape(1), sums.shape(2), sums.data(), sums.shape(3));
  });
  bind(m, "squared_distances", +[](Workers& w, P points, In<T> centres, Out<T> out) {
    squared_distances(w, unpack(points), centres.data(), centres.shape(1), out.data());
  });
  bind(m, "rank", +[](Workers& w, In<T> x, In<T> centres, Out<T> distances, Out<Index> out) {
    return rank(w, x.data(), x.shape(0), x.shape(1), centres.data(), centres.shape(0), distances.data(), out.shape(1),
                out.data());
  });
}

nb::list instruction_sets() {
  nb::list best_first;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    best_first.append("avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) best_first.append("avx2");
#endif
  best_first.append("portable");
  return best_first;
}

}  // namespace

#define DEFINE_MODULE(name) NB_MODULE(name, m)

DEFINE_MODULE(MODULE_NAME) {
  m.attr("BLOCK") = BLOCK;
  m.attr("CHUNK") = CHUNK;
  m.def("instruction_sets", instruction_sets);
  bind_distances<float>(m);
  bind_distances<double>(m);
  bind(m, "pack_labels", +[](Workers& w, In<float> labels, Out<Word> packed) {
    return pack_labels(w, labels.data(), labels.shape(0), labels.shape(1), packed.data());
  });
  bind(m, "count_pairs", +[](Workers& w, In<Word> a, In<Word> b, Index rows, Out<Index> counts) {
    count_pairs(w, a.data(), b.data(), rows, a.shape(1), b.shape(1), counts.data());
  });
}
