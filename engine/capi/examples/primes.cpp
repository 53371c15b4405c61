// A service that counts the primes below a number. One core takes the calls, and a pool of workers
// does the counting.
//
//   primes serve HOST:PORT          until SIGINT or SIGTERM; port 0 takes a free one
//   primes ask HOST:PORT NUMBER...
//
// Both take the key from SPINWIRE_KEY, which may be unset on loopback.
#include <spinwire.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr spinwire_procedure COUNT = SPINWIRE_PROCEDURE(1, 1, 0);
constexpr uint64_t MOST = 100'000'000, BAD_REQUEST = 1;
// Jobs with one worker. Neither of its rings holds more, so neither is ever full.
constexpr size_t DEPTH = 64;

void check(spinwire_result result) {
  if (result == SPINWIRE_OK) return;
  std::cerr << "primes: " << spinwire_error_message() << '\n';
  std::exit(1);
}

const char *key() { return std::getenv("SPINWIRE_KEY") ? std::getenv("SPINWIRE_KEY") : ""; }

spinwire_core *open_core() {
  spinwire_config *config;
  spinwire_core *core;
  check(spinwire_config_new(&config));
  check(spinwire_config_alone(config));
  check(spinwire_config_set(config, "idle", "sleep"));
  check(spinwire_open(config, &core));
  spinwire_config_free(config);
  return core;
}

uint64_t count_primes(uint64_t below) {
  std::vector<bool> is_multiple(below);
  uint64_t count = 0;
  for (uint64_t n = 2; n < below; n++) {
    if (is_multiple[n]) continue;
    count++;
    for (uint64_t multiple = n * n; multiple < below; multiple += n) is_multiple[multiple] = true;
  }
  return count;
}

struct Job {
  spinwire_incoming call;
  uint64_t number;
};

// A thread, with a ring to it and a ring back. Its methods are for the core's thread.
class Worker {
public:
  explicit Worker(spinwire_core *core) {
    spinwire_receiver *inbox;
    spinwire_sender *outbox;
    check(spinwire_ring_new(DEPTH, nullptr, &jobs, &inbox));
    check(spinwire_ring_new(DEPTH, nullptr, &outbox, &results));
    check(spinwire_receiver_wakes(results, core));
    thread = std::thread([inbox, outbox] {
      for (void *job; spinwire_ring_recv(inbox, &job) == SPINWIRE_OK;) {
        uint64_t &number = static_cast<Job *>(job)->number;
        number = count_primes(number);
        check(spinwire_ring_send(outbox, job));
      }
      spinwire_receiver_free(inbox);
      spinwire_sender_free(outbox);
    });
  }

  ~Worker() {
    spinwire_sender_free(jobs);
    thread.join();
    spinwire_receiver_free(results);
  }

  size_t load() const { return open; }

  void give(Job job) {
    check(spinwire_ring_try_send(jobs, new Job(job)));
    open++;
  }

  void reply_to_finished(spinwire_core *core) {
    for (void *done; spinwire_ring_try_recv(results, &done) == SPINWIRE_OK; open--) {
      std::unique_ptr<Job> job(static_cast<Job *>(done));
      check(spinwire_reply(core, job->call, &job->number, sizeof job->number));
    }
  }

private:
  spinwire_sender *jobs;
  spinwire_receiver *results;
  size_t open = 0;
  std::thread thread;
};

using Pool = std::vector<std::unique_ptr<Worker>>;

void on_call(void *arg, spinwire_core *core, spinwire_incoming call, spinwire_peer,
             const void *request, size_t len) noexcept {
  uint64_t number = MOST + 1;
  if (len == sizeof number) std::memcpy(&number, request, len);
  if (number > MOST) return check(spinwire_fail(core, call, BAD_REQUEST));
  Pool &pool = *static_cast<Pool *>(arg);
  auto is_idler = [](auto &one, auto &other) { return one->load() < other->load(); };
  Worker &worker = **std::min_element(pool.begin(), pool.end(), is_idler);
  if (worker.load() == DEPTH) return check(spinwire_refuse(core, call));
  check(spinwire_defer(core, call));
  worker.give({call, number});
}

void on_event(void *, spinwire_core *, spinwire_peer, spinwire_event event,
              const char *reason) noexcept {
  if (event == SPINWIRE_PEER_LOST) std::cerr << "primes: " << reason << '\n';
}

int serve(const char *address) {
  // Threads inherit this mask, so only `stopper` sees the signals.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  spinwire_listener *listener;
  check(spinwire_listen(address, key(), &listener));
  spinwire_core *core = open_core();
  Pool pool;
  while (pool.size() < 3) pool.push_back(std::make_unique<Worker>(core));
  check(spinwire_register(core, COUNT, on_call, &pool));
  check(spinwire_watch_peers(core, on_event, nullptr));
  check(spinwire_serve(core, listener));
  std::cout << "serving at " << spinwire_listener_address(listener) << std::endl;

  std::atomic<bool> is_stopping = false;
  std::thread stopper([&] {
    int signal;
    sigwait(&signals, &signal);
    is_stopping = true;
    spinwire_wake(core);
  });
  for (;; check(spinwire_idle(core))) {
    for (auto &worker : pool) worker->reply_to_finished(core);
    if (is_stopping && spinwire_drain(core) == SPINWIRE_OK) break;
  }
  stopper.join();
  pool.clear();
  spinwire_listener_free(listener);
  check(spinwire_close(core));
  return 0;
}

struct Question {
  uint64_t number;
  std::string answer;
};

void on_reply(void *arg, spinwire_core *, spinwire_result result, const void *reply,
              size_t len) noexcept {
  uint64_t count = 0;
  std::memcpy(&count, reply, std::min(len, sizeof count));
  static_cast<Question *>(arg)->answer =
      result == SPINWIRE_OK ? std::to_string(count) : spinwire_error_message();
}

// All the calls are under way at once.
int ask(const char *address, char **numbers) {
  std::vector<Question> questions;
  while (*numbers) questions.push_back({std::strtoull(*numbers++, nullptr, 10), ""});
  spinwire_core *core = open_core();
  spinwire_peer service;
  check(spinwire_connect(core, address, key(), &service));
  for (Question &it : questions)
    check(spinwire_start_call(core, service, COUNT, &it.number, sizeof it.number, on_reply, &it,
                              nullptr));
  for (Question &it : questions) {
    while (it.answer.empty()) check(spinwire_idle(core));
    std::cout << "primes below " << it.number << ": " << it.answer << '\n';
  }
  check(spinwire_close(core));
  return 0;
}

} // namespace

int main(int argc, char **argv) {
  if (argc == 3 && argv[1] == std::string("serve")) return serve(argv[2]);
  if (argc > 3 && argv[1] == std::string("ask")) return ask(argv[2], argv + 3);
  std::cerr << "usage: primes serve HOST:PORT | primes ask HOST:PORT NUMBER...\n";
  return 2;
}
