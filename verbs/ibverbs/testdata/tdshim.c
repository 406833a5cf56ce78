/*
 * An LD_PRELOAD library for tests that gives Soft-RoCE two traits of real NICs.
 *
 * Thread domains: it offers them, and aborts as mlx5 does when two threads post to one at once.
 * It also aborts if a QP is made outside a parent domain, or an SRQ inside one.
 *
 * Keys that identify nothing: every region reports the same lkey.
 *
 *   cc -shared -fPIC -o tdshim.so tdshim.c
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#undef ibv_reg_mr_iova2
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

enum { SHARED_LKEY = 0x5a5a, PARENT_HANDLE = 0x7fffffff };

struct domain {
	struct ibv_td td;
	atomic_int inside, parents;
};

struct parent {
	struct ibv_pd pd, *real;
	struct domain *domain;
	atomic_int qps;
};

struct region {
	struct ibv_mr *mr, real;
	struct region *next;
};

static struct ibv_context_ops rxe;
static struct region *regions;
static pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER;

static void require(int holds, const char *otherwise)
{
	if (!holds) {
		fprintf(stderr, "tdshim: %s\n", otherwise);
		abort();
	}
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
	struct domain *domain = calloc(1, sizeof(*domain));

	require(attr->comp_mask == 0, "a thread domain is asked for with unknown options");
	domain->td.context = context;
	return &domain->td;
}

static int dealloc_td(struct ibv_td *td)
{
	require(((struct domain *)td)->parents == 0, "a thread domain is freed before its parent domain");
	free(td);
	return 0;
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr)
{
	struct parent *parent = calloc(1, sizeof(*parent));

	require(attr->pd && attr->td && attr->comp_mask == 0, "a parent domain lacks its PD or its thread domain");
	parent->pd = (struct ibv_pd){.context = context, .handle = PARENT_HANDLE};
	parent->real = attr->pd;
	parent->domain = (struct domain *)attr->td;
	parent->domain->parents++;
	return &parent->pd;
}

static int shimmed(struct ibv_context *context)
{
	return verbs_get_ctx(context)->alloc_td == alloc_td;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	struct parent *parent = (struct parent *)pd;

	if (pd->handle != PARENT_HANDLE)
		return REAL(ibv_dealloc_pd)(pd);
	require(parent->qps == 0, "a parent domain is freed before its QPs");
	parent->domain->parents--;
	free(parent);
	return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	require(pd->handle != PARENT_HANDLE, "an SRQ is made in a parent domain");
	return REAL(ibv_create_srq)(pd, attr);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct parent *parent = (struct parent *)pd;
	struct ibv_qp *qp;

	if (!shimmed(pd->context))
		return REAL(ibv_create_qp)(pd, attr);
	require(pd->handle == PARENT_HANDLE, "a QP is made outside the parent domain");
	qp = REAL(ibv_create_qp)(parent->real, attr);
	if (qp) {
		qp->qp_context = parent;
		parent->qps++;
	}
	return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct parent *parent = shimmed(qp->context) ? qp->qp_context : NULL;
	int err = REAL(ibv_destroy_qp)(qp);

	if (parent && (err == 0 || err == EIO))
		parent->qps--;
	return err;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access)
{
	struct ibv_mr *mr = REAL(ibv_reg_mr_iova2)(pd, addr, length, iova, access);
	struct region *region;

	if (!mr || !shimmed(pd->context))
		return mr;
	region = malloc(sizeof(*region));
	pthread_mutex_lock(&regions_lock);
	*region = (struct region){.mr = mr, .real = *mr, .next = regions};
	regions = region;
	pthread_mutex_unlock(&regions_lock);
	mr->lkey = SHARED_LKEY;
	return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	pthread_mutex_lock(&regions_lock);
	for (struct region **link = &regions; *link; link = &(*link)->next) {
		struct region *region = *link;

		if (region->mr == mr) {
			*link = region->next;
			free(region);
			break;
		}
	}
	pthread_mutex_unlock(&regions_lock);
	return REAL(ibv_dereg_mr)(mr);
}

/* real_region finds what the kernel knows of the region that holds an address. */
static struct ibv_mr *real_region(struct ibv_pd *pd, uint64_t addr)
{
	struct region *region;

	pthread_mutex_lock(&regions_lock);
	for (region = regions; region; region = region->next)
		if (region->real.pd == pd && addr - (uintptr_t)region->real.addr < region->real.length)
			break;
	pthread_mutex_unlock(&regions_lock);
	require(region != NULL, "a request names memory that is not registered");
	return &region->real;
}

static void restore_keys(struct ibv_pd *pd, struct ibv_sge *sges, int count)
{
	for (int i = 0; i < count; i++) {
		require(sges[i].lkey == SHARED_LKEY && sges[i].length > 0, "an SGE is empty or has a wrong lkey");
		sges[i].lkey = real_region(pd, sges[i].addr)->lkey;
	}
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	struct domain *domain = ((struct parent *)qp->qp_context)->domain;
	int err;

	require(atomic_exchange(&domain->inside, 1) == 0, "two threads are in one thread domain");
	for (struct ibv_send_wr *wr = first; wr; wr = wr->next) {
		if (wr->opcode == IBV_WR_BIND_MW)
			wr->bind_mw.bind_info.mr = real_region(qp->pd, wr->bind_mw.bind_info.addr);
		else if (!(wr->send_flags & IBV_SEND_INLINE))
			restore_keys(qp->pd, wr->sg_list, wr->num_sge);
	}
	err = rxe.post_send(qp, first, bad);
	domain->inside = 0;
	return err;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	for (struct ibv_recv_wr *wr = first; wr; wr = wr->next)
		restore_keys(qp->pd, wr->sg_list, wr->num_sge);
	return rxe.post_recv(qp, first, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	for (struct ibv_recv_wr *wr = first; wr; wr = wr->next)
		restore_keys(srq->pd, wr->sg_list, wr->num_sge);
	return rxe.post_srq_recv(srq, first, bad);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = REAL(ibv_open_device)(device);
	struct verbs_context *extension;

	if (!context || device->transport_type != IBV_TRANSPORT_IB)
		return context;
	extension = verbs_get_ctx(context);
	extension->alloc_td = alloc_td;
	extension->dealloc_td = dealloc_td;
	extension->alloc_parent_domain = alloc_parent_domain;
	rxe = context->ops;
	context->ops.post_send = post_send;
	context->ops.post_recv = post_recv;
	context->ops.post_srq_recv = post_srq_recv;
	return context;
}
