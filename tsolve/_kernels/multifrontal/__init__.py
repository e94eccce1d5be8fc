"""The multifrontal factorisation (Duff and Reid, 1983), which is LU, LDLᵀ, LDLᴴ and Cholesky's in one.

`symbolic` orders the unknowns and groups them into *fronts*, which form a tree. A front is a dense matrix whose first
rows and columns are its *pivots*. It is the sum of A's entries in those, and of its children's *update matrices*.
Eliminating the pivots leaves a *panel* of the factor, and the front's own update matrix. `host` does that arithmetic
on the CPU, and `cuda/direct` on a GPU, in the same layout.

Pivots are eliminated in blocks of up to 32. For a front F whose first block is F₁₁,

    H₀ᵀ F₁₁ H₁ = D,    Z₀ = F₂₁ H₁,    Z₁ = F₁₂ᵀ H₀,    and    F₂₂ − Z₀ D⁻¹ Z₁ᵀ is what remains.

D is diagonal. Without pivoting, H₀ᵀ and H₁ are the inverses of the block's unit triangular factors, so a solve is
nothing but products. Each *side* s has a panel in column-major order, with Hₛ on the diagonal and Zₛ below. Side 0
holds the lower triangle of every matrix, and side 1 that of its transpose. A symmetric matrix needs side 0 alone, since
side 1 would be the same, or its conjugate if the matrix is Hermitian.

Pivoting stays inside a block, so the layout depends on the pattern alone. A small pivot gets a multiple of another row
added to it, and of that column too if the matrix is symmetric (Lagrange's reduction). That bounds the growth as Bunch
and Kaufman's 2 × 2 pivots do, leaves the determinant and the inertia as they are, and never happens in a definite
matrix. A pivot that is still zero is replaced, and refinement makes up for it (Li and Demmel, 1998).
"""
