/* A stand-in for libdcmi.so, with the real library's traps. fake_dcmi.py steers it through files
 * beside the library: `state` (shared memory), `events` (a FIFO) and `calls` (a log). */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { INVALID = -8001, NOT_PERMITTED = -8002, INNER = -8005, NOT_EXIST = -8008, NOT_READY = -8012,
       RESET_FAIL = -8015, OCCUPIED = -8020, NO_CONFIG = -8023, NOT_SUPPORT = -8255 };
enum { CHIPS = 16, RULES = 32, ANY = -1 };
enum { RETURN = 1, HANG, CRASH };
enum { WORKS, DOES_NOTHING, STRANDS };
enum { HOST, CONTAINER, VIRTUAL_MACHINE };

/* Shared with fake_dcmi.py, field for field. */
struct chip {
    int32_t listed, card, index, logic, phy, partner, group, dropped, absent, stranded;
    int32_t health, network, resets, lists_caller, ub_status, has_ip[2], code_count, pid_count, vnpu_count;
    uint32_t board, super_pod, sdid, multi_bit_errors, die[5], codes[128], lasting[128], pids[64];
    uint32_t pci[4], hccs_ports, hccs_lanes[16], hccs_errors[16];
    uint8_t ip[2][16];
    char name[32], product[32], vnpus[8][16];
    int64_t boots_at_ms;
};
struct rule { int32_t action, device, argument, value; char call[52]; };
struct state {
    int32_t boot_ms, in_band, channel_state, overlaps, runs_in;
    int64_t delivered;
    struct rule rules[RULES];
    struct chip chips[CHIPS];
};
struct order { uint32_t logic, code, assertion, severity, count, distinct; };

/* The driver's own types. */
struct chip_info { char type[32], name[32], version[32]; uint32_t cores; };
struct chip_info_v2 { struct chip_info first; char npu_name[32]; };
struct ip_addr { uint8_t bytes[16]; int type; };
struct process { int pid; unsigned long memory; };
struct filter { uint64_t flags; uint32_t event_id; uint8_t severity, node_type, reserved[32]; };
struct fault {
    uint32_t code; uint16_t logic; uint8_t nodes[4], severity, assertion; int serials[2];
    uint64_t raised_ms; char name[256], additional[32]; uint8_t reserved[32];
};
struct event { int type; struct fault fault; };
struct total_resource { uint32_t count, ids[32]; uint64_t rest[28]; };
struct vdev_query { uint32_t id, padding; char name[16]; uint64_t rest[30]; };
_Static_assert(sizeof(struct event) == 360 && sizeof(struct filter) == 48, "layout");
_Static_assert(sizeof(struct total_resource) == 360 && sizeof(struct vdev_query) == 264, "layout");

static volatile struct state *shared;
static struct chip *chips;
static int log_fd, callers, initialised, prepared;
static struct { int listed, card, index, logic; } recorded[CHIPS]; /* once, by dcmi_init */

static int open_beside(const char *name, int flags) {
    Dl_info self;
    char path[4096];
    dladdr((void *)open_beside, &self);
    int folder = strrchr(self.dli_fname, '/') - self.dli_fname;
    snprintf(path, sizeof path, "%.*s/%s", folder, self.dli_fname, name);
    return open(path, flags | O_CLOEXEC);
}

__attribute__((constructor)) static void attach(void) {
    int fd = open_beside("state", O_RDWR);
    if (lseek(fd, 0, SEEK_END) != sizeof(struct state)) abort();
    shared = mmap(NULL, sizeof(struct state), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    chips = (struct chip *)shared->chips;
    log_fd = open_beside("calls", O_WRONLY | O_APPEND);
}

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

static int is_named(const char *prefix) { return !strncmp(chips[0].name, prefix, strlen(prefix)); }

/* The dcmiv2 call in progress, which does its work through the code of its older twin. */
static __thread const char *v2_call;

/* Logs the call and applies the test's rules. Not 0: return that. */
static int enter(const char *call, struct chip *chip, int argument) {
    int device = chip ? chip->phy : ANY, code = 0;
    if (v2_call && strcmp(call, "after_reset")) call = v2_call;
    if (__sync_fetch_and_add(&callers, 1)) shared->overlaps++;
    dprintf(log_fd, "%d %s %d %d\n", getpid(), call, device, argument);
    for (int i = 0; i < RULES && !code; i++) {
        volatile struct rule *rule = &shared->rules[i];
        if (!rule->action || (rule->device != ANY && rule->device != device)) continue;
        if (rule->argument != ANY && rule->argument != argument) continue;
        if (rule->call[0] && strcmp((char *)rule->call, call)) continue;
        if (rule->action == RETURN) code = rule->value;
        if (rule->action == CRASH) prctl(PR_SET_DUMPABLE, 0), raise(SIGSEGV);
        while (rule->action == HANG) usleep(5000);
    }
    __sync_fetch_and_sub(&callers, 1);
    /* An Ascend 950 answers only the dcmiv2 calls, and no other chip answers those. */
    return !code && is_named("Ascend950") != !!v2_call ? NOT_SUPPORT : code;
}

static struct chip *find(int card, int index) {
    for (int i = 0; i < CHIPS; i++)
        if (recorded[i].listed && recorded[i].card == card && recorded[i].index == index)
            return &chips[i];
    return NULL;
}

#define ENTER(chip, argument) \
    do { int code_ = enter(__func__, chip, argument); if (code_) return code_; } while (0)
#define ON_CHIP(argument) \
    struct chip *chip = find(card, index); \
    if (!chip) return INVALID; \
    ENTER(chip, argument)

static int is_down(struct chip *chip) {
    return chip->dropped || chip->stranded || now_ms() < chip->boots_at_ms;
}
static int is_on_bus(struct chip *chip) { return chip->listed && !chip->stranded; }

int dcmi_init(void) {
    ENTER(NULL, 0);
    for (int i = 0; i < CHIPS && !initialised; i++) {
        recorded[i].listed = is_on_bus(&chips[i]);
        recorded[i].card = chips[i].card;
        recorded[i].index = chips[i].index;
        recorded[i].logic = chips[i].logic;
    }
    initialised = 1;
    return 0;
}

int dcmi_get_card_list(int *count, int *cards, int length) {
    ENTER(NULL, 0);
    if (!initialised) return INNER;
    *count = 0;
    for (int i = 0; i < CHIPS; i++) {
        if (!recorded[i].listed || (*count && cards[*count - 1] == recorded[i].card)) continue;
        if (*count == length) return INVALID;
        cards[(*count)++] = recorded[i].card;
    }
    return 0;
}

int dcmi_get_device_num_in_card(int card, int *count) {
    ENTER(NULL, card);
    *count = 0;
    for (int i = 0; i < CHIPS; i++)
        if (recorded[i].listed && recorded[i].card == card) *count = recorded[i].index + 1;
    return *count ? 0 : INVALID;
}

int dcmi_get_device_logic_id(int *logic, int card, int index) {
    ENTER(NULL, card);
    struct chip *chip = find(card, index);
    if (!chip) return INVALID;
    *logic = recorded[chip - chips].logic;
    return 0;
}

int dcmi_get_device_phyid_from_logicid(unsigned logic, unsigned *phy) {
    for (struct chip *chip = chips; chip < chips + CHIPS; chip++) {
        if (!is_on_bus(chip) || chip->logic != (int)logic) continue;
        ENTER(chip, 0);
        *phy = chip->phy;
        return 0;
    }
    return NOT_EXIST;
}

int dcmi_get_device_chip_info(int card, int index, struct chip_info *info) {
    ON_CHIP(0);
    if (is_down(chip)) return NOT_READY;
    *info = (struct chip_info){"Ascend", "", "V1", 20};
    memcpy(info->name, chip->name, sizeof info->name);
    return 0;
}

int dcmi_get_device_health(int card, int index, unsigned *health) {
    *health = 4;
    ON_CHIP(0);
    if (is_down(chip)) return NOT_READY;
    if (chip->absent || !chip->listed) *health = 0xFFFFFFFF;
    else *health = chip->code_count ? chip->health : 0;
    return 0;
}

int dcmi_get_device_errorcode_v2(int card, int index, int *count, unsigned *codes, unsigned length) {
    ON_CHIP(0);
    if (is_down(chip) || chip->absent) return INNER;
    *count = chip->code_count;
    if ((unsigned)*count > length) return INVALID;
    memcpy(codes, chip->codes, *count * sizeof *codes);
    return 0;
}

static void (*handler)(struct event *);
static struct filter wanted;

static void *deliver(void *fifo) {
    static struct event event; /* one buffer, spoilt after each callback */
    struct order order;
    while (read((intptr_t)fifo, &order, sizeof order) == sizeof order && order.count) {
        for (uint32_t i = 0; i < order.count; i++) {
            event = (struct event){0, {.code = order.code + i % order.distinct, .logic = order.logic,
                .severity = order.severity, .assertion = order.assertion, .raised_ms = 1000000}};
            snprintf(event.fault.name, 256, "deviceid=%u, event %08X", order.logic, event.fault.code);
            memset(event.fault.additional, 0xFE, sizeof event.fault.additional);
            if (!wanted.flags) handler(&event);
            memset(&event, 0xEE, sizeof event);
            shared->delivered++;
        }
    }
    close((intptr_t)fifo);
    return NULL;
}

#ifndef OLD_DRIVER
int dcmi_subscribe_fault_event(int card, int index, struct filter filter,
                               void (*callback)(struct event *)) {
    ENTER(NULL, 0);
    static const uint8_t zeros[32];
    if (card != -1 || index != -1 || !callback) return INVALID;
    if (filter.flags > 7 || memcmp(filter.reserved, zeros, sizeof zeros)) return INVALID;
    if (!strcmp(chips[0].name, "310")) return NOT_SUPPORT;
    if (handler) return OCCUPIED;
    handler = callback, wanted = filter;
    pthread_t thread;
    pthread_create(&thread, NULL, deliver, (void *)(intptr_t)open_beside("events", O_RDWR));
    return pthread_detach(thread);
}

int dcmi_get_all_device_count(int *count) {
    ENTER(NULL, 0);
    *count = 0;
    for (int i = 0; i < CHIPS; i++) *count += is_on_bus(&chips[i]);
    return 0;
}

int dcmi_get_device_chip_info_v2(int card, int index, struct chip_info_v2 *info) {
    ON_CHIP(0);
    if (is_down(chip)) return NOT_READY;
    *info = (struct chip_info_v2){{"Ascend", "", "V1", 20}, "npu"};
    memcpy(info->first.name, chip->name, sizeof info->first.name);
    return 0;
}

int dcmi_get_device_die_v2(int card, int index, int type, uint32_t *die) {
    ON_CHIP(type);
    if (type != (v2_call ? 2 : 1)) return NOT_SUPPORT;
    if (is_down(chip)) return NOT_READY;
    memcpy(die, chip->die, sizeof chip->die);
    return 0;
}

int dcmi_get_device_info(int card, int index, int command, unsigned sub, void *out, unsigned *size) {
    ON_CHIP(command);
    if (command == 12 && sub == 1) {
        if (*size != 48) return INVALID;
        uint32_t pod[12] = {chip->sdid, 384, chip->super_pod, chip->sdid >> 22};
        memcpy(out, pod, sizeof pod);
    } else if (command == 16 && sub == 1 && chip->hccs_ports) {
        uint32_t lanes[33] = {chip->hccs_ports}, *next = lanes + 1; /* packed, not by port */
        if (*size != sizeof lanes) return INVALID;
        if (is_down(chip)) return NOT_READY;
        for (int port = 0; port < 16; port++)
            if (chip->hccs_ports >> port & 1) *next++ = chip->hccs_lanes[port];
        memcpy(out, lanes, sizeof lanes);
    } else if (command == 16 && sub == 3 && chip->hccs_ports) {
        uint32_t counters[8][16] = {0};
        if (*size != sizeof counters) return INVALID;
        memset(counters, 0x11, 2 * sizeof counters[0]);
        memcpy(counters[2], chip->hccs_errors, sizeof counters[2]);
        memcpy(out, counters, sizeof counters);
    } else if (command == 52 && sub == 1) {
        struct total_resource total = {.count = chip->vnpu_count};
        if (*size != sizeof total) return INVALID;
        for (int i = 0; i < chip->vnpu_count; i++) total.ids[i] = 100 + i;
        memcpy(out, &total, sizeof total);
    } else if (command == 52 && sub == 0) {
        struct vdev_query *query = out;
        if (*size != sizeof *query || query->id - 100 >= (unsigned)chip->vnpu_count) return INVALID;
        memcpy(query->name, chip->vnpus[query->id - 100], sizeof query->name);
        memset(query->rest, 0x01, sizeof query->rest);
    } else {
        return NOT_SUPPORT;
    }
    return 0;
}

int dcmi_get_device_pcie_info_v2(int card, int index, uint32_t *info) {
    ON_CHIP(0);
    uint32_t all[16] = {0x19E5, 0x19E5, 0xD802, 0x3000};
    memcpy(all + 4, chip->pci, sizeof chip->pci);
    memcpy(info, all, sizeof all);
    return 0;
}

int dcmi_get_device_errorcode_string(int card, int index, unsigned code, char *text, int size) {
    ON_CHIP(size);
    if (size < 48) return INVALID;
    snprintf(text, size, "code %08X", code);
    return 0;
}
#endif

int dcmi_get_device_board_info(int card, int index, uint32_t *info) {
    ON_CHIP(0);
    memcpy(info, (uint32_t[4]){chip->board, 0, 0, card}, 16);
    return 0;
}

int dcmi_get_product_type(int card, int index, char *text, int size) {
    ON_CHIP(0);
    if (size < 32) return INVALID;
    if (!chip->product[0]) return NOT_SUPPORT;
    memcpy(text, chip->product, sizeof chip->product);
    return 0;
}

int dcmi_get_device_ip(int card, int index, int port_type, int port, struct ip_addr *ip,
                       struct ip_addr *mask) {
    ON_CHIP(ip->type);
    if (port_type != 1 || port != 0 || (unsigned)ip->type > 1) return INVALID;
    if (is_down(chip)) return NOT_READY;
    if (!chip->has_ip[ip->type]) return NO_CONFIG;
    memcpy(ip->bytes, chip->ip[ip->type], sizeof ip->bytes);
    memset(mask->bytes, 0xFF, 3);
    return 0;
}

int dcmi_get_netdev_brother_device(int card, int index, int *partner) {
    ON_CHIP(0);
    *partner = chip->partner;
    return 0;
}

int dcmi_get_device_ecc_info(int card, int index, int type, uint32_t *info) {
    ON_CHIP(type);
    if (type != 2) return NOT_SUPPORT;
    uint32_t longer[9] = {1, 0, 0, 0, chip->multi_bit_errors, 0, 2, 0xEEEEEEEE, 0xEEEEEEEE};
    memcpy(info, longer, sizeof longer);
    return 0;
}

int dcmi_get_device_resource_info(int card, int index, struct process *processes, int *count) {
    ON_CHIP(0);
    if (!is_on_bus(chip)) return INNER;
    memset(processes, 0, 64 * sizeof *processes);
    for (*count = 0; *count < chip->pid_count; ++*count)
        processes[*count] = (struct process){chip->pids[*count], 1 << 20};
    if (chip->lists_caller) processes[(*count)++].pid = getpid();
    return 0;
}

int dcmi_get_device_boot_status(int card, int index, int *status) {
    ON_CHIP(0);
    if (!is_on_bus(chip)) return INVALID;
    *status = chip->dropped ? 0 : is_down(chip) ? 3 : 16;
    return 0;
}

int dcmi_get_device_network_health(int card, int index, int *state) {
    ON_CHIP(0);
    *state = chip->network;
    return 0;
}

static void reboot(struct chip *chip) {
    int kept = 0;
    chip->boots_at_ms = now_ms() + shared->boot_ms;
    for (int i = 0; i < chip->code_count; i++)
        if (chip->lasting[i]) chip->codes[kept] = chip->codes[i], chip->lasting[kept++] = 1;
    chip->code_count = kept;
    chip->dropped = chip->absent = 0;
    chip->resets++;
}

#define FOR_GROUP(member) \
    for (struct chip *member = chips; member < chips + CHIPS; member++) \
        if (member->group == chip->group)

/* The container is a privileged one. */
static int may_reset(struct chip *chip) {
    int board = chip->board, is_card = (board >= 0x10 && board <= 0x13) || (board | 1) == 0x29;
    if (is_named("310B") || (is_named("910B") && is_card)) return shared->runs_in == HOST;
    return !is_named("Ascend9") || shared->runs_in != VIRTUAL_MACHINE;
}

int dcmi_set_device_reset(int card, int index, int in_band) {
    ON_CHIP(in_band);
    if (!may_reset(chip)) return NOT_PERMITTED;
    if (strstr(chip->product, "Duo") && index != 0) return NOT_SUPPORT;
    if (!in_band && !prepared) return RESET_FAIL;
    FOR_GROUP(member) {
        if (!in_band || shared->in_band == WORKS) reboot(member);
        else if (shared->in_band == STRANDS) member->stranded = 1;
    }
    return enter("after_reset", chip, in_band);
}

int dcmi_get_device_outband_channel_state(int card, int index, int *state) {
    int in_container = shared->runs_in == CONTAINER && is_named("Ascend910");
    if (shared->runs_in != HOST && !in_container) return NOT_PERMITTED;
    ON_CHIP(0);
    *state = shared->channel_state;
    return 0;
}

int dcmi_pre_reset_soc(int card, int index) {
    ON_CHIP(0);
    prepared = 1; /* in this process only */
    FOR_GROUP(member) member->stranded = 1;
    return 0;
}

int dcmi_rescan_soc(int card, int index) {
    ON_CHIP(0);
    if (!prepared) return INNER;
    FOR_GROUP(member) member->stranded = 0;
    return 0;
}

#ifndef OLD_DRIVER
int dcmi_get_topo_info_by_device_id(int card, int index, int card2, int index2, int *link) {
    ON_CHIP(card2);
    struct chip *other = find(card2, index2);
    if (!other) return INVALID;
    *link = other == chip ? 0 : other->group == chip->group ? 3 : 2; /* itself, HCCS, or PCIe */
    return 0;
}

#define AS_V2(call) do { v2_call = __func__; int code_ = call; v2_call = NULL; return code_; } while (0)
#define ON_DEV(twin, ...) AS_V2(twin(card_of(dev), dev == -1 ? -1 : 0, __VA_ARGS__))

static int card_of(int dev) {
    for (int i = 0; i < CHIPS; i++)
        if (recorded[i].listed && recorded[i].logic == dev) return recorded[i].card;
    return dev == -1 ? -1 : -2;
}

static int list_devices(int *devs, int *count, int length) {
    ENTER(NULL, 0);
    if (!initialised) return INNER;
    *count = 0;
    for (int dev = 0; dev < CHIPS; dev++) {
        if (card_of(dev) < 0) continue;
        if (*count == length) return INVALID;
        devs[(*count)++] = dev;
    }
    return 0;
}

static int ub_status(int card, int index, int *status) {
    ON_CHIP(0);
    for (int port = 1; port <= 36; port++) status[port] = 1;
    *status = chip->ub_status;
    return 0;
}

int dcmiv2_init(void) { AS_V2(dcmi_init()); }
int dcmiv2_get_device_list(int *devs, int *count, int length) { AS_V2(list_devices(devs, count, length)); }
int dcmiv2_get_all_device_count(int *count) { AS_V2(dcmi_get_all_device_count(count)); }
int dcmiv2_get_chip_phy_id_by_dev_id(int dev, unsigned *phy) { AS_V2(dcmi_get_device_phyid_from_logicid(dev, phy)); }
int dcmiv2_get_device_chip_info(int dev, void *info) { ON_DEV(dcmi_get_device_chip_info_v2, info); }
int dcmiv2_get_device_board_info(int dev, void *info) { ON_DEV(dcmi_get_device_board_info, info); }
int dcmiv2_get_device_pcie_info(int dev, void *info) { ON_DEV(dcmi_get_device_pcie_info_v2, info); }
int dcmiv2_get_device_die_id(int dev, int type, void *die) { ON_DEV(dcmi_get_device_die_v2, type, die); }
int dcmiv2_get_device_health(int dev, unsigned *health) { ON_DEV(dcmi_get_device_health, health); }
int dcmiv2_get_device_ecc_info(int dev, int type, void *info) { ON_DEV(dcmi_get_device_ecc_info, type, info); }
int dcmiv2_get_device_boot_status(int dev, int *status) { ON_DEV(dcmi_get_device_boot_status, status); }
int dcmiv2_get_ub_port_link_status(int dev, int *status) { ON_DEV(ub_status, status); }
int dcmiv2_reset_device(int dev, int in_band) { ON_DEV(dcmi_set_device_reset, in_band); }
int dcmiv2_get_device_info(int dev, int command, unsigned sub, void *out, unsigned *size) {
    ON_DEV(dcmi_get_device_info, command, sub, out, size);
}
int dcmiv2_get_device_error_code_list(int dev, int *count, unsigned *codes, unsigned length) {
    ON_DEV(dcmi_get_device_errorcode_v2, count, codes, length);
}
int dcmiv2_get_device_error_info(int dev, unsigned code, char *text, int size) {
    ON_DEV(dcmi_get_device_errorcode_string, code, text, size);
}
int dcmiv2_subscribe_fault_event(int dev, struct filter filter, void (*callback)(struct event *)) {
    ON_DEV(dcmi_subscribe_fault_event, filter, callback);
}
int dcmiv2_get_device_proc_mem_info(int dev, struct process *processes, int *count) {
    ON_DEV(dcmi_get_device_resource_info, processes, count);
}
int dcmiv2_get_device_outband_channel_state(int dev, int *state) {
    ON_DEV(dcmi_get_device_outband_channel_state, state);
}
#endif
