/* Prints the nanoseconds that each FTB_Publish took, and last those until all was on a disk.
 * Usage: libftb EVENTS MICROSECONDS_BETWEEN */
#include <libftb.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static long long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

int main(int argc, char **argv) {
    FTB_client_t info = {"", "ftb.mpi.bench", "bench", "kvs_1", "FTB_SUBSCRIPTION_NONE", 0};
    FTB_event_info_t event = {"FTB_MPI_PROCS_COMM_ERROR", "error"};
    FTB_event_properties_t properties = {1, "[id: {kvs_4821_0_node17:{3}}]"};
    FTB_client_handle_t client;
    FTB_event_handle_t handle;
    if (argc != 3 || FTB_Connect(&info, &client) ||
        FTB_Declare_publishable_events(client, NULL, &event, 1))
        return 1;
    int count = atoi(argv[1]), pause_us = atoi(argv[2]);
    long long *took = calloc(count + 1, sizeof *took), began = now_ns();
    for (int i = 0; i < count; i++) {
        if (pause_us)
            usleep(pause_us);
        long long before = now_ns();
        if (FTB_Publish(client, event.event_name, &properties, &handle))
            return 1;
        took[i] = now_ns() - before;
    }
    FTB_Disconnect(client);
    took[count] = now_ns() - began;
    for (int i = 0; i <= count; i++)
        printf("%lld\n", took[i]);
    return 0;
}
