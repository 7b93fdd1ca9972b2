// Numbers are int32. A layer is the length and the text of its description, the number of its chains, and for each:
//   origin, length, sealed;  the number of runs, and for each its first cell's index, first position and length;
//   whether the moment follows;  the number of opening rows;  and then the arrays of `visit_arrays`.
#include "ggml/snapshot.h"

#include <algorithm>
#include <map>
#include <set>

namespace kvpack::ggml {
namespace {

constexpr int kLongestChain = 1 << 28, kLongestDescription = 4096;

struct Run {
  int32_t index, position, count;
};

struct Contents {
  int length, sealed;
  bool has_moment;
  int opening_rows;
  std::set<int> pages;
};

std::string describe(const Layer& layer) {
  const Geometry& shape = layer.geometry;
  return layer.format_name + " for " + std::to_string(shape.heads) + (shape.latent ? " latent of " : " heads of ") +
         std::to_string(shape.widths[kKeys]) + " and " + std::to_string(shape.widths[kValues]);
}

void add_pages(const Run& run, std::set<int>& pages) {
  for (int page = run.position / kPageTokens; page * kPageTokens < run.position + run.count; page++) pages.insert(page);
}

template <class Visit>
void visit_arrays(const Layer& layer, Chain& chain, const Contents& contents, const Visit& visit) {
  visit(chain.balance.data(), chain.balance.size() * sizeof(float));
  if (contents.has_moment) visit(chain.moment.data(), chain.moment.size() * sizeof(float));
  for (const Side side : kSides) {
    const size_t row_bytes = layer.geometry.widths[side] * sizeof(Half);
    visit(chain.opening[side].data(), contents.opening_rows * layer.geometry.heads * row_bytes);
    for (int head = 0; layer.is_pack(side) && head < layer.geometry.heads; head++) {
      visit(layer.exact_row(chain, side, head, 0), std::min(contents.length, kSinkTokens) * row_bytes);
      for (int at = std::max(contents.sealed, kSinkTokens); at < contents.length; at++) {
        visit(layer.exact_row(chain, side, head, at), row_bytes);
      }
    }
    for (const int page : contents.pages) {
      if (layer.is_pack(side) && page * kPageTokens >= contents.sealed) break;
      visit(layer.block_of(side, chain.blocks[page]), layer.block_bytes(side));
    }
  }
}

}  // namespace

void save_cells(const Layer& layer, const std::vector<int32_t>& cells, Omit omit, Bytes& bytes) {
  const auto write = [&](const void* data, size_t size) {
    bytes.insert(bytes.end(), static_cast<const uint8_t*>(data), static_cast<const uint8_t*>(data) + size);
  };
  const auto write_number = [&](int32_t value) { write(&value, sizeof value); };

  std::map<int64_t, std::pair<Chain*, std::vector<Run>>> chains;
  for (int index = 0; index < int(cells.size()); index++) {
    const auto [chain, position] = layer.place_of(cells[index]);
    if (!chain) continue;
    std::vector<Run>& runs = chains.try_emplace(chain->serial, chain, std::vector<Run>()).first->second.second;
    const bool follows = !runs.empty() && runs.back().index + runs.back().count == index &&
                         runs.back().position + runs.back().count == position;
    follows ? void(runs.back().count++) : runs.push_back({index, position, 1});
  }

  const std::string description = describe(layer);
  write_number(description.size()), write(description.data(), description.size()), write_number(chains.size());
  for (const auto& [serial, entry] : chains) {
    const auto& [chain, runs] = entry;
    Contents contents{};
    for (const Run& run : runs) {
      contents.length = std::max(contents.length, run.position + run.count);
      add_pages(run, contents.pages);
    }
    contents.sealed = std::min(chain->sealed, contents.length);
    contents.has_moment = omit == Omit::kNothing && !chain->moment.empty();
    if (omit != Omit::kMomentAndOpening && contents.pages.count(0)) {
      contents.opening_rows = std::min<int>(contents.length, chain->opening[kKeys].size() / layer.geometry.row(kKeys));
    }
    for (const int number : {chain->origin, contents.length, contents.sealed, int(runs.size())}) write_number(number);
    write(runs.data(), runs.size() * sizeof(Run));
    write_number(contents.has_moment), write_number(contents.opening_rows);
    visit_arrays(layer, *chain, contents, write);
  }
}

void load_cells(Layer& layer, const std::vector<int32_t>& cells, ByteReader& bytes) {
  for (const int32_t cell : cells) layer.release(cell);
  std::string description(bytes.number("A saved description's length", 0, kLongestDescription), ' ');
  bytes.read(description.data(), description.size());
  if (description != describe(layer)) {
    throw std::invalid_argument("The cache was saved as " + description + ", but is " + describe(layer) + " here.");
  }
  const int size = int(cells.size());
  for (int chains = bytes.number("The number of saved chains", 0, size); chains--;) {
    const int origin = bytes.number("A saved origin", 0, kLongestChain);
    Contents contents{};
    const int length = contents.length = bytes.number("A saved length", 1, kLongestChain);
    contents.sealed = bytes.number("A saved sealed length", std::max(length - kRingTokens, 0), length);
    Chain* chain = nullptr;  // it is made for its first cell, so that releasing the cells ends it
    for (int runs = bytes.number("The number of saved runs", 1, size); runs--;) {
      Run run;
      run.index = bytes.number("A saved cell", 0, size - 1);
      run.position = bytes.number("A saved position", 0, length - 1);
      run.count = bytes.number("A saved run's length", 1, std::min(size - run.index, length - run.position));
      if (!chain) chain = &layer.start_chain(origin);
      for (int i = 0; i < run.count; i++) layer.assign(cells[run.index + i], *chain, run.position + i);
      add_pages(run, contents.pages);
    }
    require(chain->length == length, "A saved chain does not end with a cell.");
    chain->stored = length, chain->sealed = contents.sealed;
    contents.has_moment = bytes.number("A saved moment's flag", 0, layer.is_pack(kKeys) && !layer.geometry.latent);
    contents.opening_rows = bytes.number("The number of saved opening rows", 0, kOpeningTokens);
    require(!contents.opening_rows || contents.opening_rows == std::min(length, kOpeningTokens),
            "A saved chain has only a part of its opening.");
    if (contents.has_moment) chain->moment.resize(layer.geometry.heads * moment_size(layer.geometry.widths[kKeys]));
    for (const Side side : kSides) chain->opening[side].resize(contents.opening_rows * layer.geometry.row(side));
    visit_arrays(layer, *chain, contents, [&](void* data, size_t count) { bytes.read(data, count); });
  }
}

}  // namespace kvpack::ggml
